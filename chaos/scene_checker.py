"""Judges one scene whose run has completed, from what the senders did and what the run noted and returned."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from chaos import scenes
from chaos.branch_checker import Violation


@dataclass
class Scene:
    """It has a method for each workflow, which yields what was wrong."""

    plan: scenes.Plan
    # Of every run, by number.
    actions: Mapping[int, list[Any]]
    marks: list[dict[str, Any]]
    result: Any
    heirs_result: Any
    receipts: list[int]
    # The payloads that are left on its token.
    unread: list[Any]
    figures: Counter[str]

    def violations(self) -> Iterator[Violation]:
        workflow = self.plan["workflow"]
        self.figures[f"scenes of a {workflow}"] += 1
        return ((workflow, case) for case in getattr(self, f"_{workflow}")())

    def _did(self, *kinds: str) -> list[Any]:
        return [each for each in self.actions[self.plan["number"]] if each.kind in kinds]

    def _reached(self, point: str) -> int:
        return min(each["at"] for each in self.marks if each["point"] == point)

    def _subscriber(self) -> Iterator[str]:
        facts, (last,) = {"topic": self.plan["topic"]}, self._did("last broadcast")
        sent = {(each.number, each.turn): each for own in self.actions.values() for each in own if each.facts == facts}
        heard = [(each["number"], each["turn"]) for each in self.result]
        self.figures["broadcasts heard"] += len(heard)
        if len(set(heard) & sent.keys()) < len(heard):
            yield f"it heard {heard}, of which one is a repeat or was not sent on its topic"
            return
        for name, each in sent.items():
            if name in heard and each.committed_at < self._reached("before"):
                yield f"it heard {name}, which was sent before it subscribed"
            if name not in heard and self._reached("after") < each.began_at and each.committed_at < last.began_at:
                yield f"it missed {name}"
        for first, second in combinations(heard, 2):
            if sent[second].committed_at < sent[first].began_at:
                yield f"it heard {first} before {second}"

    def _watcher(self) -> Iterator[str]:
        was_in_time = self._did("save")[-1].committed_at < self._reached("before") + self.plan["size"] * 1000
        self.figures["timeouts of a wait_until"] += self.result is None
        if self.result is None and was_in_time:
            yield "it timed out although the save was in time"
        elif self.result not in (None, "paid"):
            yield f"it went on while its row was {self.result}"

    def _ballot(self) -> Iterator[str]:
        first, barred, last, withdrawal = (*self._did("vote"), *self._did("last vote"), *self._did("withdraw"))
        self.figures["withdrawals that beat a last vote"] += withdrawal.accepted
        if not first.accepted or barred.accepted:
            yield "its first vote was refused, or a repeated or excluded one was accepted"
        if last.accepted == withdrawal.accepted:
            yield f"its last vote and its withdrawal were both {'accepted' if last.accepted else 'refused'}"
        elif self.result != (expected := [scenes.FIRST, scenes.SECOND] if last.accepted else None):
            yield f"it heard of the votes {self.result}, not of {expected}"

    def _receiver(self) -> Iterator[str]:
        # Neither is, if the sender was killed before it could note the first answer.
        if all(each.accepted for each in self._did("deliver")):
            yield "both copies of its delivery were answered as new"
        if self.result + self.unread != ["event", self._did("signal")[0].turn]:
            yield f"it got {self.result}, and {self.unread} are buffered"

    def _latecomer(self) -> Iterator[str]:
        brief, lasting = self._did("signal with ttl", "signal")
        self.figures["signals that expired"] += self.result != brief.turn
        # Time spent waiting for a worker does not count, so this is the earliest that its wait can be taken to begin.
        awake = self._did("start")[0].began_at + self.plan["size"] * 1000
        if self.result == brief.turn and brief.committed_at + brief.facts["ttl"] * 1000 < awake:
            yield "it took a signal that had expired before its wait"
        elif self.result != brief.turn and self._did("see it wait"):
            yield "a signal expired although its wait was open"
        if lasting.turn not in (self.result, *self.unread):
            yield "a signal with no ttl was lost"

    def _restarter(self) -> Iterator[str]:
        sent = [each.turn for each in self._did("signal with start", "signal")]
        if self.receipts != sent or self.unread:
            yield f"{sent} were sent, {self.receipts} handled, and {self.unread} are buffered"

    def _narrator(self) -> Iterator[str]:
        shown: dict[Any, list[Any]] = {}
        for chunk in (chunk for each in self._did("read", "last read") for chunk in each.facts):
            self.figures[f"chunks of the kind {chunk['kind']}"] += 1
            shown[chunk["step"]] = [*shown.get(chunk["step"], []), chunk["data"]] if chunk["kind"] == "data" else []
        expected = [[[nonce, index] for index in range(scenes.CHUNKS)] for nonce in sorted(self.result)]
        if sorted(shown.values()) != expected:
            yield f"its reader was left with {shown}, and the executions {self.result} were recorded"

    def _patient(self) -> Iterator[str]:
        # Only the step that followed the failure is done again.
        if self.receipts != (expected := [0, 1, 2, 2] if self.plan["twist"] else [0, 1]):
            yield f"its atomic steps wrote {self.receipts}, not {expected}"
        if len(keys := {each["key"] for each in self.marks}) != 1:
            yield f"the step that was retried had {len(keys)} idempotency keys"

    def _holder(self) -> Iterator[str]:
        sent = [each.turn for each in self._did("signal")]
        if (got := [self.result, self.heirs_result, *self.unread]) != sent:
            yield f"{sent} were sent, and it, its heir and the buffer have {got}"
