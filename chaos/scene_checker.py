"""Judges one scene whose run has completed, from what the senders did and what the run noted and returned."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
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

    def _receiver(self) -> Iterator[str]:
        # Neither is, if the sender was killed before it could note the first answer.
        if all(each.accepted for each in self._did("deliver")):
            yield "both copies of its delivery were answered as new"
        if self.result + self.unread != ["event", self._did("signal")[0].turn]:
            yield f"it got {self.result}, and {self.unread} are buffered"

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
