"""Tracks the branches that wait for a time, a signal or a limit, and decides which of them resumes first."""

import json
import time
from collections import Counter, deque
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from django.utils.functional import cached_property

from django_durable import hooks, instants, waiting
from django_durable.engine import outcomes, waits
from django_durable.engine.history import Entry
from django_durable.engine.hooks import LimitGates
from django_durable.engine.outcomes import Outcome
from django_durable.engine.passes import Pass
from django_durable.features.branches.fibers import Fiber
from django_durable.signals import token_prefixes, waiters

# While steps are running, poll for the other branches' signals this often, in seconds.
_SIGNAL_POLL_SECONDS = 0.2
# Poll for admitted limit tickets more often, since an admission mostly follows the end of one of those steps.
_TICKET_POLL_SECONDS = 0.02
# How many of the paused calls a suspension's log line names.
_MAX_NOTES = 3


class PausedCall(NamedTuple):
    """The call in which a branch is paused."""

    entry: Entry
    note: str
    after_commit: Callable[[], None] | None

    @property
    def takes_signals(self) -> bool:
        return self.entry.status == "waiting" and self.entry.kind != "step"

    @property
    def ticket(self) -> str | None:
        """The call named by the limit ticket, if this is a step that waits for a limit."""
        is_step = self.entry.status == "waiting" and self.entry.kind == "step"
        return json.loads(self.entry.detail or "{}").get("turn") if is_step else None


class PausedCalls:
    """The paused fibers of one pass."""

    def __init__(self, current: Pass) -> None:
        self._pass = current
        self._paused: dict[Fiber, PausedCall] = {}
        # The fibers that wait for a signal, by their checkpoint's position.
        self._listeners: dict[int, Fiber] = {}
        # Those of them whose signals a replay would fetch, such as a subscription's.
        self._fetching: set[Fiber] = set()
        # The wake time of each fiber that has one.
        self._timers: dict[Fiber, int] = {}
        # The fibers that wait for a limit, by `PausedCall.ticket`.
        self._in_limit_queue: dict[str, Fiber] = {}
        self._admitted: deque[str] = deque()
        # When to poll next, on the monotonic clock.
        self._poll_signals_at = 0.0
        self._poll_tickets_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._paused)

    def add(self, fiber: Fiber, pause: PausedCall) -> None:
        self._paused[fiber] = pause
        if pause.entry.wake_at is not None:
            self._timers[fiber] = pause.entry.wake_at
        if pause.takes_signals:
            if token_prefixes.filled_on_demand(json.loads(pause.entry.detail or "{}").get("tokens", ())):
                self._fetching.add(fiber)
            self._listeners[pause.entry.position] = fiber
            self._poll_signals_at = 0
            return
        ticket = pause.ticket
        if ticket:
            self._in_limit_queue[ticket] = fiber

    def remove(self, fiber: Fiber) -> None:
        pause = self._paused.pop(fiber)
        self._fetching.discard(fiber)
        self._timers.pop(fiber, None)
        self._listeners.pop(pause.entry.position, None)
        self._in_limit_queue.pop(pause.ticket or "", None)

    @cached_property
    def parked(self) -> Counter[int]:
        """How many tokens the wait at each position held when this was first read."""
        with self._pass.engine_queries():
            return Counter(waiting.call_blocking(waiters.positions_parked, self._pass.run.run_id))

    def first_to_wake(self, *, patient: bool) -> Fiber | None:
        """Return the fiber whose signal or wake time came first, or else one that a limit has admitted, or None.

        With `patient`, a poll is skipped if its interval has not passed.
        """
        current = self._pass
        moment, timer = self._first_timer()
        with current.engine_queries():
            if current.redelivered:
                redelivered_at = current.redelivered.first_among(self._awaited())
                if redelivered_at:
                    return self._listeners[redelivered_at]
            is_timer_due = timer and moment <= current.clock.estimate() and current.clock.has_come(int(moment))
            fiber = timer if is_timer_due else None
            if self._listeners and (fiber or not patient or time.monotonic() >= self._poll_signals_at):
                for position, sent_at in waiting.call_blocking(waiters.first_signals, current.run.run_id):
                    if position in self._listeners:
                        if sent_at < moment:
                            return self._listeners[position]
                        # The timer is earlier than this signal, even if it was not due a moment ago.
                        fiber = timer
                        break
                self._poll_signals_at = time.monotonic() + _SIGNAL_POLL_SECONDS
                if fiber:
                    # Check for a cancel before firing the timer. A cancel closes the waits, and so hides signals that
                    # may have come in time.
                    current.journal.confirm()
                    current.mode.stop_if_cancelling()
                    # This timer may be a wait's deadline, written as a race or with asyncio.timeout().
                    if self._paused[fiber].entry.kind not in ("step", "undo"):
                        waiting.call_blocking(waits.block_if_replaced, current)
            return fiber or (self._first_admitted(patient) if self._in_limit_queue else None)

    def _first_admitted(self, patient: bool) -> Fiber | None:
        """Return the next fiber whose step a limit has admitted, if there is one."""
        while self._admitted and self._admitted[0] not in self._in_limit_queue:
            self._admitted.popleft()
        if not self._admitted and (not patient or time.monotonic() >= self._poll_tickets_at):
            admitted = waiting.call_blocking(hooks.only(LimitGates).admitted_calls, self._pass.run.run_id)
            self._admitted.extend(filter(self._in_limit_queue.get, admitted))
            self._poll_tickets_at = time.monotonic() + _TICKET_POLL_SECONDS
        return self._in_limit_queue[self._admitted.popleft()] if self._admitted else None

    def _awaited(self) -> dict[str, int]:
        """Return the position of the wait on each token."""
        details = {at: json.loads(self._paused[fiber].entry.detail or "") for at, fiber in self._listeners.items()}
        return {token: at for at, detail in details.items() for token in detail.get("tokens", ())}

    def _first_timer(self) -> tuple[float, Fiber | None]:
        """Return the earliest wake time and its fiber, or (inf, None)."""
        fiber = min(self._timers, key=self._timers.__getitem__, default=None)
        return (self._timers[fiber], fiber) if fiber else (inf, None)

    @property
    def can_stay_in_memory(self) -> bool:
        """Whether a signal is awaited, and a cached pass would find it just as a replay would."""
        return bool(self._listeners) and not self._fetching

    def seconds_to_next_poll(self) -> float:
        """Return the seconds until the next timer or poll is due."""
        to_timer = (self._first_timer()[0] - self._pass.clock.estimate()) / instants.SECOND
        poll_at = min(
            self._poll_signals_at if self._listeners else inf, self._poll_tickets_at if self._in_limit_queue else inf
        )
        # Never return 0, since the estimate runs a little ahead of the database's clock, which decides.
        return max(min(to_timer, poll_at - time.monotonic()), 0.001)

    def suspension(self) -> Outcome:
        """Return the outcome that suspends the run until the earliest wake time."""
        pauses = list(self._paused.values())
        moment, timer = self._first_timer()
        more = f" and {len(pauses) - _MAX_NOTES} more" if len(pauses) > _MAX_NOTES else ""
        # A cluster claims the whole run, so its steps are sent one at a time.
        send = next((each.after_commit for each in pauses if each.after_commit), None)
        note = ", ".join(each.note for each in pauses[:_MAX_NOTES]) + more
        return outcomes.dispatched(self._pass.run, outcomes.suspended(note, int(moment) if timer else None), send)
