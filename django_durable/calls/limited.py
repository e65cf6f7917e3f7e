"""Steps and children under a limit."""

import json
from collections.abc import Sequence

from django_durable.definition.definitions import Definition
from django_durable.definition.limit import Line
from django_durable.errors import ConfigError, traceback_of
from django_durable.payloads import dumps
from django_durable.replay.entrance import give_up, refuse_held, row_for
from django_durable.replay.history import Entry
from django_durable.replay.outcomes import BranchCancelled
from django_durable.replay.passes import Pass
from django_durable.store import admission, turns


class StepTurn:
    """Around all the attempts of one call."""

    def __init__(self, current: Pass, entry: Entry, line: Line) -> None:
        self._pass, self._entry, self._line = current, entry, line
        # With its line, so that a step whose limit has changed does not use the old one's turn.
        self._call = f"{entry.kind} {entry.path or entry.position} {line.id}"
        self._detail = dumps({"limit": line.name, "key": line.key, "turn": self._call})

    def __enter__(self) -> "StepTurn":
        self._pass.turns.wanted.add(self._call)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        current = self._pass
        if error is None or isinstance(error, BranchCancelled):
            current.turns.wanted.discard(self._call)
            current.turns.leave(self._call)
            give_up(current, current.turns.unused & {self._call})

    def resume(self) -> None:
        """Among branches, one query tells for them all whose turn has come."""
        current, entry = self._pass, self._entry
        if current.pace.is_shared and entry.detail == self._detail and self._call in current.turns.unused:
            current.pace.pause(entry, f"waits for {self._line}")

    def take(self) -> bool:
        """In the attempt's own thread, just before it begins, since a rate is about when steps really start."""
        return self._pass.turns.take(turns.join_and_start, row_for(self._pass, self._call, self._line))

    def wait(self) -> bool:
        """Stand in line until it is admitted. False if it had been already."""
        current, entry = self._pass, self._entry
        current.turns.unused.add(self._call)
        with current.transaction(entry):
            if turns.stand_in_line(row_for(current, self._call, self._line)):
                return False
            entry.detail, entry.token, entry.wake_at = self._detail, None, None
            current.record(entry, "waiting")
        current.pace.pause(entry, f"waits for {self._line}")
        return True

    def leave(self, pause_until: int | None) -> None:
        """After an attempt. The pause comes first, or the next in line would start."""
        if pause_until:
            with self._pass.guarded():
                admission.mark(self._line, "pause", pause_until)
        # This pass would keep the slot alive, and its next attempt would start on the same turn.
        if fault := self._pass.turns.leave(self._call, of=self._line):
            self._pass.stop(self._pass.dropped(fault))


def lines_for_children(current: Pass, kind: str, workflow: Definition, inputs: Sequence[str]) -> list[Line | None]:
    """Just before the call takes its position. A refusal takes it instead, since a replay might not find its cause."""
    known = current.peek()
    if known and known.status == "failed" and not known.detail:
        entry = current.advance(kind, workflow.name)
        raise ConfigError(json.loads(entry.error or "")["message"])
    if known or not workflow.limit:
        return [None] * len(inputs)
    try:
        lines = [workflow.line_for(text) for text in inputs]
        refuse_held(current, [line for line in lines if line], f"A child run of {workflow.name!r}")
    except ConfigError as error:
        current.stop_if_databases_fault(error)
        entry = current.advance(kind, workflow.name)
        entry.error = dumps({"message": str(error), "traceback": traceback_of(error), "types": []})
        current.record(entry, "failed")
        current.pace.see(entry)
        raise
    return lines
