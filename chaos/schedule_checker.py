"""Judges one schedule that was made at run time, from its sender's two actions and what its runs noted."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from chaos.branch_checker import Violation

# Microseconds.
_EVERY = 1_000_000


def violations(
    overlap: str, actions: list[Any], runs: list[Any], marks: Mapping[str, list[Any]], figures: Counter[str]
) -> Iterator[Violation]:
    if len(actions) < 2 or not actions[1].accepted or any(each.status != "completed" for each in runs):
        yield "unfinished", f"its schedule's runs are {[each.status for each in runs]} after {len(actions)} actions"
        return
    made, removed = actions
    figures["runs of schedules made at run time"] += len(runs)
    runs = sorted(runs, key=lambda each: marks[each.id][0]["due"])
    for run in runs:
        due = marks[run.id][0]["due"]
        if due < made.began_at + _EVERY or min(run.created_at, marks[run.id][0]["at"]) < due:
            yield "early", f"{run.id} was started before its time"
        if run.created_at > removed.committed_at:
            yield "schedule", f"{run.id} was started after its schedule was removed"
    for first, second in pairwise(runs):
        gap = marks[second.id][0]["due"] - marks[first.id][0]["due"]
        if not gap or gap % _EVERY:
            yield "schedule", f"{first.id} and {second.id} are {gap} µs apart"
        ended = next(each["at"] for each in marks[first.id] if each["point"] == "after")
        if overlap == "skip" and second.created_at < ended:
            yield "schedule", f"{second.id} was started before {first.id} had ended"
        figures["occurrences skipped or missed"] += max(gap // _EVERY - 1, 0)
