"""Steps and children under a limit."""

from django_durable.definition.limit import LimitQueue
from django_durable.engine.history import Entry
from django_durable.engine.outcomes import BranchCancelled
from django_durable.engine.passes import Pass
from django_durable.features.limits import admission, tickets
from django_durable.features.limits.pass_tickets import tickets_of
from django_durable.features.limits.run_gate import give_up, row_for
from django_durable.payloads import dumps


class StepLimitGate:
    """Around all the attempts of one call."""

    def __init__(self, current: Pass, entry: Entry, line: LimitQueue) -> None:
        self._pass, self._entry, self._line = current, entry, line
        # With its line, so that a step whose limit has changed does not use the old one's turn.
        self._call = f"{entry.kind} {entry.path or entry.position} {line.id}"
        self._detail = dumps({"limit": line.name, "key": line.key, "turn": self._call})

    def __enter__(self) -> "StepLimitGate":
        tickets_of(self._pass).wanted.add(self._call)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        current = self._pass
        if error is None or isinstance(error, BranchCancelled):
            tickets_of(current).wanted.discard(self._call)
            tickets_of(current).leave(self._call)
            give_up(current, tickets_of(current).unused & {self._call})

    def resume(self) -> None:
        """Among branches, one query tells for them all whose turn has come."""
        current, entry = self._pass, self._entry
        if current.mode.in_branches and entry.detail == self._detail and self._call in tickets_of(current).unused:
            current.mode.pause(entry, f"waits for {self._line}")

    def take(self) -> bool:
        """In the attempt's own thread, just before it begins, since a rate is about when steps really start."""
        return tickets_of(self._pass).take(tickets.join_and_start, row_for(self._pass, self._call, self._line))

    def wait(self) -> bool:
        """Stand in line until it is admitted. False if it had been already."""
        current, entry = self._pass, self._entry
        tickets_of(current).unused.add(self._call)
        with current.transaction(entry):
            if tickets.stand_in_line(row_for(current, self._call, self._line)):
                return False
            entry.detail, entry.token, entry.wake_at = self._detail, None, None
            current.record(entry, "waiting")
        current.mode.pause(entry, f"waits for {self._line}")
        return True

    def leave(self, pause_until: int | None) -> None:
        """After an attempt. The pause comes first, or the next in line would start."""
        if pause_until:
            with self._pass.engine_queries():
                admission.mark(self._line, "pause", pause_until)
        # This pass would keep the slot alive, and its next attempt would start on the same turn.
        if fault := tickets_of(self._pass).leave(self._call, of=self._line):
            self._pass.stop(self._pass.dropped(fault))
