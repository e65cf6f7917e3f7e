"""Judges one run's rewinds, and tells the other checks what they changed. Those then judge it as a fresh run."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import takewhile
from math import inf
from typing import Any

from chaos.branch_checker import Violation

Note = dict[str, Any]


class Rewinds:
    """Among the facts of each are the path that it went `to`, the paths that it `kept`, and the run's `generation`."""

    def __init__(self, actions: list[Any], set_aside: list[Any]) -> None:
        self.all, self.set_aside = [each for each in actions if each.kind == "rewind"], set_aside
        self.cancels = [each for each in actions if each.kind == "cancel" and each.accepted]

    def violations(self, children: list[Any], sightings: list[Note], figures: Counter[str]) -> Iterator[Violation]:
        for rewind in self.all:
            figures.update(["rewinds", f"rewinds of a run that was {rewind.facts['status']}"])
            if not _cuts_at_its_target(rewind, sightings):
                yield "rewind", f"a rewind to {rewind.facts['to'] or 'the start'} kept {rewind.facts['kept']}"
        for child in children:
            if (start := self._start_of(child)) is None:
                continue
            commits = [each.committed_at for each in self.all if each.committed_at >= start.set_aside_at]
            commit = min(commits, default=inf)
            # A rewind lets an earlier cancel finish, which takes one more pass if the child may have undo steps.
            was_being_cancelled = any(each.began_at < commit for each in self.cancels) and child.cancelling
            is_late = child.ended_at is None or child.ended_at > commit
            if is_late and not (was_being_cancelled and child.status == "cancelled"):
                yield "rewind", f"{child.id} went on after its start was set aside"

    def own(self, children: list[Any]) -> list[Any]:
        return [each for each in children if self._start_of(each) is None]

    def _start_of(self, child: Any) -> Any:
        """The checkpoint that started it, if that was set aside."""
        for each in self.set_aside:
            if each.kind == "child" and each.result == child.id:
                return each
            if each.kind == "map" and each.detail and json.loads(each.detail)["prefix"] in child.parent_token:
                return each
        return None

    def standing(self, saw: list[Note]) -> list[Any]:
        """The outcomes that one pass saw, up to the first that a rewind took back."""
        outcomes = [each["outcome"] for each in saw]
        generations = [each.facts["generation"] for each in self.all]
        if saw[0]["generation"] not in generations:
            return outcomes
        later = self.all[generations.index(saw[0]["generation"]) :]
        return list(takewhile(lambda outcome: all(outcome[0] in each.facts["kept"] for each in later), outcomes))

    def since(self, executions: list[Note], pauses: list[Note]) -> list[Note]:
        """Those that a pass after the last rewind began."""
        if not self.all:
            return executions
        last = self.all[-1]
        frozen = {each["paused"] for each in pauses if each["since"] < last.committed_at and last.began_at < each["at"]}
        return [each for each in executions if each["at"] > last.committed_at and each["pid"] not in frozen]

    def keys(self, uses: list[Note], pauses: list[Note]) -> Iterator[Violation]:
        """A call gets a new idempotency key only by a rewind, and never has that of an outcome which was set aside."""
        firsts: dict[Any, dict[str, int]] = defaultdict(dict)
        for use in sorted(uses, key=lambda each: each["at"]):
            firsts[use["call"]].setdefault(use["key"], use["at"])
        for call, keys in firsts.items():
            if any(sum(each.began_at < at for each in self.all) < count for count, at in enumerate(keys.values())):
                yield "key", f"call {call} had {len(keys)} idempotency keys"
        recorded = [each.result for each in self.set_aside if each.kind == "step" and each.status == "completed"]
        spent = {each["key"] for each in uses if each.get("nonce", "") in recorded}
        for use in (each for each in self.since(uses, pauses) if each["key"] in spent):
            yield "key", f"call {use['call']} ran again with the key that it had before the rewind"


def _cuts_at_its_target(rewind: Any, sightings: list[Note]) -> bool:
    """All that the workflow saw before the target is kept, and nothing from there on."""
    to, kept, generation = (rewind.facts[each] for each in ("to", "kept", "generation"))
    if to is None or to in kept:
        return not kept
    earlier = [each for each in sightings if each["generation"] == generation and each["at"] < rewind.began_at]
    paths = list(dict.fromkeys(each["outcome"][0] for each in earlier))
    if to in paths:
        return [each for each in paths if each in kept] == paths[: paths.index(to)]
    return not rewind.facts["in_a_row"] or kept == [str(each) for each in range(1, int(to))]
