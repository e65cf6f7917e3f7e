"""Judges one ended run that has branches or is async. It imports nothing of the engine's."""

import json
from collections import Counter
from collections.abc import Iterator
from math import inf
from typing import Any

from chaos import ledger, trees
from chaos.timeline import Call, Timeline

# A kind of violation, and the case.
Violation = tuple[str, str]

# The kind of checkpoint that a call leaves, where that is not its own kind.
_KINDS = {
    **dict.fromkeys(["awaited", "flaky", "atomic", "write", *trees.SLOW_CALLS], "step"),
    **dict.fromkeys(["wait", "bounded"], "signal"),
}


class BranchChecker:
    def __init__(self, run: Any, plan: Any, history: list[Any], figures: Counter[str]) -> None:
        self.run, self.history, self.figures = run, history, figures
        self.timeline = Timeline(plan["operations"], history, plan["workflow"] == "tasks")
        self.calls = list(self.timeline.calls.values())

    def shape(self) -> Iterator[Violation]:
        """The other checks mean nothing unless this one finds nothing."""
        planned = {each.node["path"]: _KINDS.get(each.node["kind"], each.node["kind"]) for each in self.calls}
        found = Counter((each.path, each.kind) for each in self.history)
        if strays := found - Counter(planned.items()):
            yield "ending", f"its history is not its plan, which has no {list(strays)}"
        seen = [each.seen for each in self.history if each.seen]
        if len(set(seen)) < len(seen):
            yield "order", "two of its outcomes have the same place in the order"
        is_whole = self.run.status != "cancelled"
        for call in self.calls:
            path, was_made = call.node["path"], call.made < call.cut
            if call.checkpoint and not (was_made and call.made <= call.shown):
                yield "order", f"{path} has a checkpoint, although its branch had not got there"
            elif was_made and is_whole and call.shown == inf:
                yield "ending", f"{path} was called, and its outcome was never seen"
            elif call.status == "failed" or (call.status == "cancelled" and call.shown < call.cut):
                yield "ending", f"{path} is {call.status} for no reason"
        if is_whole and self.timeline.end == inf:
            yield "ending", "it ended before its branches did"

    def order(self, passes: list[list[Any]]) -> Iterator[Violation]:
        returned = self.timeline.returned()
        expected = {"outputs": self.timeline.outputs, "returned": returned}
        if self.run.status == "completed" and self.run.result != expected:
            yield "record", f"its result is {self.run.result}, and its records say {expected}"
        self.figures["passes whose order was checked"] += len(passes)
        for saw in passes:
            if saw != returned[: len(saw)]:
                yield "order", f"a pass saw {saw}, and its records say {returned}"

    def losers(self, executed: set[str]) -> Iterator[Violation]:
        for call in (each for each in self.calls if each.cut < each.shown < inf):
            path, kind = call.node["path"], call.checkpoint.kind
            self.figures["steps in flight in a loser" if call.has_outcome else "calls cancelled in a loser"] += 1
            if call.has_outcome and kind != "step":
                yield "loser", f"the {kind} at {path} is {call.status}, although its branch had been cancelled"
            elif not call.has_outcome and path in executed:
                yield "loser", f"the step at {path} began, and was cancelled instead of being seen through"

    def timers(self, jumps: list[Any]) -> Iterator[Violation]:
        for call in filter(_has_fired, self.calls):
            self.figures["timers"] += 1
            began = self.timeline.shown[int(call.made) - 1].ended_at if call.made else self.run.created_at
            if (early := ledger.timer_start(began, jumps) + call.node["size"] * 1000 - call.checkpoint.ended_at) > 0:
                yield "early", f"{call.node['path']} fired {early} µs early"

    def signals(self, lane: str, sent: list[Any], left: list[Any]) -> Iterator[Violation]:
        waits = [each for each in self.calls if each.checkpoint and each.checkpoint.kind == "signal"]
        waits = sorted((each for each in waits if each.node["lane"] == lane), key=lambda each: each.made)
        taken = [each.checkpoint.result for each in waits if each.status == "completed"]
        turns = [each.turn for each in sent]
        self.figures.update({"signals consumed": len(taken), "signals still buffered": len(left)})
        if taken + left != turns:
            yield "signal", f"{turns} were sent on {lane!r}, {taken} consumed, and {left} are buffered"
            return
        queue = list(sent)
        for wait in waits:
            if queue:
                yield from self._earliest_wins(wait, queue[0])
            if wait.status == "completed":
                queue.pop(0)

    def _earliest_wins(self, wait: Call, signal: Any) -> Iterator[Violation]:
        """Against the wait's own deadline, and against the timers of the other branches."""
        path = wait.node["path"]
        for timer in (each for each in self.calls if each.node["kind"] in ("sleep", "bounded") and each.checkpoint):
            if (wake_at := timer.checkpoint.wake_at) is None:
                continue
            if _has_fired(timer) and wait.is_open_at(timer.shown) and signal.committed_at < wake_at:
                yield "deadline", f"{timer.node['path']} fired although a signal for {path} was in time"
            is_rival = timer is wait or (timer.node["kind"] == "sleep" and timer.is_open_at(wait.shown))
            is_late = signal.began_at >= max(wake_at, timer.checkpoint.created_at)
            if wait.status == "completed" and is_rival and is_late:
                yield "deadline", f"{path} took a signal that was sent after {timer.node['path']} was due"

    def children(self, children: list[Any]) -> Iterator[Violation]:
        started: list[int] = []
        abandoned: set[int] = set()
        for call in self.calls:
            if call.node["kind"] == "child" and call.has_outcome:
                started.append(call.node["size"])
            # One that was cancelled before it began has no progress.
            elif call.node["kind"] == "map" and call.checkpoint and call.checkpoint.detail:
                started += (inputs := trees.map_inputs(call.node["size"]))
                abandoned.update(() if call.has_outcome else inputs)
        if sorted(found := [json.loads(each.input) for each in children]) != sorted(started):
            yield "children", f"it has children for {found}, not for {started}"
        for child, size in zip(children, found, strict=True):
            may_be_cancelled = self.run.status == "cancelled" or (size in abandoned and ":map:" in child.parent_token)
            if child.status != "completed" and not (child.status == "cancelled" and may_be_cancelled):
                yield "children", f"{child.id} is {child.status}"

    def in_order(self) -> list[Any]:
        return [each.checkpoint for each in sorted(self.calls, key=lambda each: each.shown) if each.checkpoint]


def _has_fired(call: Call) -> bool:
    return call.status == "timed_out" or (call.node["kind"], call.status) == ("sleep", "completed")
