"""The gate before each attempt of a limited step."""

from collections.abc import Callable

from django_durable import waiting
from django_durable.definition.limit import LimitQueue
from django_durable.engine.history import NEW, Entry
from django_durable.engine.outcomes import BranchCancelled
from django_durable.engine.passes import Pass
from django_durable.features.limits import admission, tickets
from django_durable.features.limits.pass_tickets import tickets_of
from django_durable.features.limits.run_gate import drop_tickets, row_for


class StepLimitGate:
    """Implements `StepGate` with a ticket. It is entered once, around all the attempts of one call."""

    def __init__(self, current: Pass, entry: Entry, queue: LimitQueue) -> None:
        self._pass = current
        self._entry = entry
        self._queue = queue
        # The call includes the queue's id, so that a step whose limit has changed does not use the old limit's ticket.
        self._call = f"{entry.kind} {entry.call_path} {queue.id}"

    @property
    def _detail(self) -> str:
        """What the checkpoint says while the step waits."""
        detail = {"limit": self._queue.name, "key": self._queue.key, "turn": self._call}
        return self._pass.waiting_detail(self._entry, detail)

    def __enter__(self) -> "StepLimitGate":
        tickets_of(self._pass).wanted.add(self._call)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        current = self._pass
        if error is None or isinstance(error, BranchCancelled):
            tickets_of(current).wanted.discard(self._call)
            tickets_of(current).leave(self._call)
            drop_tickets(current, tickets_of(current).unused & {self._call})

    def resume(self) -> None:
        """Go on waiting, if an earlier pass left this branch's step in the queue.

        One query then finds the admitted steps of all the branches.
        """
        current = self._pass
        entry = self._entry
        if current.mode.in_branches and entry.detail == self._detail and self._call in tickets_of(current).unused:
            current.mode.pause(entry, f"waits for {self._queue}")

    def attempt_check(self) -> Callable[[], bool]:
        """Return the function that takes a ticket in the attempt's own thread, just before the attempt.

        A rate is about when steps really start, and a ticket must not be held while its step waits for a slot. If
        neither matters, the ticket is taken now, so that no slot is held during that commit.
        """
        current = self._pass
        is_new = self._entry.status == NEW and not current.mode.in_branches
        if is_new and not self._queue.config.rate and current.runner.has_quick_slots:
            is_taken = self._take()
            return lambda: is_taken
        return self._take

    def _take(self) -> bool:
        return tickets_of(self._pass).take(tickets.join_and_start, row_for(self._pass, self._call, self._queue))

    def wait(self) -> bool:
        """Join the queue, and wait until the step is admitted. Return False if it did not have to wait."""
        current = self._pass
        entry = self._entry
        tickets_of(current).unused.add(self._call)
        has_to_wait = self._join_queue()
        if has_to_wait:
            current.mode.pause(entry, f"waits for {self._queue}")
        return has_to_wait

    @waiting.blocking
    def _join_queue(self) -> bool:
        """Join the queue, and record the wait. Return False instead if the step is admitted already."""
        current = self._pass
        entry = self._entry
        with current.transaction(entry):
            if tickets.enqueue(row_for(current, self._call, self._queue)):
                return False
            entry.detail = self._detail
            entry.token = None
            entry.wake_at = None
            current.record(entry, "waiting")
        return True

    def leave(self, pause_until: int | None) -> None:
        """Release the ticket after an attempt. Any pause is stored first, or the next step in the queue would start."""
        if pause_until:
            with self._pass.engine_queries():
                waiting.call_blocking(admission.add_marker, self._queue, "pause", pause_until)
        # If the release fails, drop the pass. It would keep the slot alive, and its next attempt would reuse the
        # ticket.
        fault = tickets_of(self._pass).leave(self._call, queue=self._queue)
        if fault:
            self._pass.stop(self._pass.dropped(fault))
