"""Judges the slow async steps, the runs that hang, and the steps that shared a worker with a hang."""

import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from chaos.branch_checker import Violation
from chaos.executions import Notes

Note = dict[str, Any]

_SECOND = 1_000_000
# A fault can still cost a worker a lease or a connection for this long after it has ended.
_AFTERMATH = 2 * _SECOND
# A run is blocked once it has hung for 2 s. The worker's watchdog counts that in ticks, so it may be one tick early.
_EARLIEST_BLOCK = 1.5 * _SECOND
_RETRY_OF_BLOCKED_RUN = 60 * _SECOND
# A hang can affect the steps that its worker begins this long before or after it.
_REACH_OF_HANG = 3 * _SECOND

_HANGING_SOURCE = str(Path(__file__).parent / "project" / "hanging.py")
_HANGING_LINES = {"spinner": ("while True:", "pass"), "sleeper": ("_replies.get()",)}
_HANG_ERROR = re.compile(r"\S*hanging\.py:(\d+) has run for 2 s outside any step")


class WorkerChecker:
    def __init__(self, notes: Notes, figures: Counter[str], *, has_one_writer: bool) -> None:
        """`has_one_writer` is for SQLite, where a worker that is frozen in a write holds up all the others."""
        self.notes = notes
        self.figures = figures
        self.has_one_writer = has_one_writer

    def hang(self, run: Any, sighting: Any) -> Iterator[Violation]:
        """Check that the run was blocked at its line. `sighting` is the action of the sender that saw it blocked."""
        self.figures["runs that hung"] += 1
        error = sighting.facts
        match = _HANG_ERROR.match(error)
        line = linecache.getline(_HANGING_SOURCE, int(match[1])).strip() if match else None
        if line not in _HANGING_LINES[run.workflow]:
            yield "hang", f"its error does not name the line that hangs: {error[:200]}"
        hangs = [each for each in self.notes["hang"] if each["run"] == run.id]
        self.figures["hangs on the shared thread"] += sum("durable-workflows" in each["thread"] for each in hangs)
        if not any(each["at"] + _EARLIEST_BLOCK < sighting.began_at for each in hangs):
            yield "hang", "it was blocked before it had hung for 2 s"
        for earlier, later in pairwise(hangs):
            is_retry = later["at"] - earlier["at"] > _RETRY_OF_BLOCKED_RUN
            if not (is_retry or self._was_struck(earlier, later["at"])):
                yield "hang", f"it hung again at {later['at']} instead of being blocked, with no fault to excuse that"

    def repeats(self, slow_runs: set[str], actions: Mapping[str, list[Any]]) -> Iterator[Violation]:
        """Check that a step of a slow run, or one near a hang, is repeated only after a fault or a rewind."""
        by_call = defaultdict(list)
        for each in sorted(self.notes["step"], key=lambda each: each["at"]):
            by_call[each["run"], each["call"], each["key"]].append(each)
            self.figures["steps that shared a worker with a hang"] += self._is_near_hang(each)
        for (run_id, call, _), executions in by_call.items():
            rewinds = [each for each in actions.get(run_id, []) if each.kind == "rewind"]
            for earlier, later in pairwise(executions):
                is_judged = run_id in slow_runs or self._is_near_hang(earlier)
                if is_judged and not self._excuses_repeat(earlier, later, rewinds):
                    yield "repeat", f"{run_id}: call {call} ran again at {later['at']}, with no fault to excuse that"

    def drafts(self, recorded: Mapping[str, str], rows: list[Any]) -> Iterator[Violation]:
        """Check the rows that async steps wrote before and after their await. `recorded` has run ids by nonce."""
        written = defaultdict(list)
        for row in rows:
            written[row.nonce].append((row.begun_by, row.finished_by))
        for each in self.notes["step"]:
            if each.get("queries") and each["nonce"] in recorded:
                self.figures["async steps that queried around an await"] += 1
                found = written[each["nonce"]]
                if found != [(recorded[each["nonce"]], each["key"])]:
                    yield "async step", f"{each['run']}: call {each['call']} was recorded, and its rows are {found}"

    def timeouts(self) -> Iterator[Violation]:
        """Check that each async step that overran its timeout was cancelled, unless a fault struck its worker."""
        cancelled = {each["nonce"] for each in self.notes["cancelled"]}
        self.figures["async steps cancelled at their timeout"] += len(cancelled)
        for each in self.notes["failure"]:
            if "nonce" not in each or each["nonce"] in cancelled:
                continue
            # With no later attempt, the campaign may have ended before the timeout was due.
            later = [one["at"] for one in self.notes["step"] if one["key"] == each["key"] and one["at"] > each["at"]]
            if later and not self._was_struck(each, min(later)):
                yield "async step", f"{each['run']}: call {each['call']} was retried, and its first attempt went on"

    def _is_near_hang(self, execution: Note) -> bool:
        return any(
            each["pid"] == execution["pid"] and abs(each["at"] - execution["at"]) < _REACH_OF_HANG
            for each in self.notes["hang"]
        )

    def _excuses_repeat(self, earlier: Note, later: Note, rewinds: list[Any]) -> bool:
        if any(each.began_at < later["at"] and earlier["at"] < each.committed_at + _AFTERMATH for each in rewinds):
            return True
        # A worker that was frozen just before the step's first line notes its execution second.
        began_late = any(
            each["paused"] == later["pid"] and each["since"] < earlier["at"] and later["at"] < each["at"] + _AFTERMATH
            for each in self.notes["pause"]
        )
        return began_late or self._was_struck(earlier, later["at"])

    def _was_struck(self, note: Note, until: int) -> bool:
        """Return whether the note's worker was killed, frozen or cut off between the note and `until`.

        On SQLite, other writers can also keep a heartbeat waiting for longer than the campaign's short lease.
        """
        pid = note["pid"]
        if any(each["killed"] == pid and note["at"] < each["at"] < until for each in self.notes["kill"]):
            return True
        if self.has_one_writer and any(
            each["run"] == note["run"] and note["at"] < each["at"] < until for each in self.notes["takeover"]
        ):
            self.figures["repeats excused by a takeover on SQLite"] += 1
            return True
        pauses = [each for each in self.notes["pause"] if self.has_one_writer or each["paused"] == pid]
        outages = [*pauses, *self.notes["cut"]]
        return any(each["since"] < until and note["at"] < each["at"] + _AFTERMATH for each in outages)
