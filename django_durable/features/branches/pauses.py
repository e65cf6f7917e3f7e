"""The branches that wait for a time or a signal, and which of them goes on first."""

import json
import time
from collections import Counter, deque
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from django.utils.functional import cached_property

from django_durable import hooks, instants
from django_durable.engine import outcomes
from django_durable.engine.history import Entry
from django_durable.engine.hooks import LimitGates
from django_durable.engine.outcomes import Outcome
from django_durable.engine.passes import Pass
from django_durable.features.branches.fibers import Fiber
from django_durable.signals import waiters

# While steps are under way, the other branches' signals are looked for this often.
_POLL = 0.2
# And their turns at limits, which mostly come when one of those steps has ended.
_POLL_TURNS = 0.02
_NOTES = 3


class Pause(NamedTuple):
    entry: Entry
    note: str
    after_commit: Callable[[], None] | None

    @property
    def takes_signals(self) -> bool:
        return self.entry.status == "waiting" and self.entry.kind != "step"

    @property
    def turn(self) -> str | None:
        """The call, if it is a step that waits for a limit."""
        is_step = self.entry.status == "waiting" and self.entry.kind == "step"
        return json.loads(self.entry.detail or "{}").get("turn") if is_step else None


class Pauses:
    def __init__(self, current: Pass) -> None:
        self._pass = current
        self._paused: dict[Fiber, Pause] = {}
        self._listeners: dict[int, Fiber] = {}
        self._in_line: dict[str, Fiber] = {}
        self._admitted: deque[str] = deque()
        # On the monotonic clock.
        self._look_at = self._look_for_turns_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._paused)

    def add(self, fiber: Fiber, pause: Pause) -> None:
        self._paused[fiber] = pause
        if pause.takes_signals:
            self._listeners[pause.entry.position], self._look_at = fiber, 0
        elif turn := pause.turn:
            self._in_line[turn] = fiber

    def remove(self, fiber: Fiber) -> None:
        pause = self._paused.pop(fiber)
        self._listeners.pop(pause.entry.position, None)
        self._in_line.pop(pause.turn or "", None)

    @cached_property
    def parked(self) -> Counter[int]:
        """For each position, how many tokens it held when this was first asked."""
        with self._pass.engine_queries():
            return Counter(waiters.positions_parked(self._pass.run.run_id))

    def first_to_wake(self, *, patient: bool) -> Fiber | None:
        """Whose signal was sent first, or whose time came first. If `patient`, a look for signals can be put off."""
        current, (moment, fiber) = self._pass, self._first_timer()
        with current.engine_queries():
            if current.redelivered and (position := current.redelivered.first_among(self._awaited())):
                return self._listeners[position]
            if not (fiber and moment <= current.clock.estimate() and current.clock.has_come(int(moment))):
                moment, fiber = inf, None
            if self._listeners and (fiber or not patient or time.monotonic() >= self._look_at):
                for position, sent_at in waiters.first_signals(current.run.run_id):
                    if position in self._listeners:
                        return self._listeners[position] if sent_at < moment else fiber
                self._look_at = time.monotonic() + _POLL
                if fiber:
                    # A cancel closes the waits, and so hides their signals, which may have been in time.
                    current.journal.confirm()
                    current.mode.stop_if_cancelling()
            return fiber or (self._first_admitted(patient) if self._in_line else None)

    def _first_admitted(self, patient: bool) -> Fiber | None:
        while self._admitted and self._admitted[0] not in self._in_line:
            self._admitted.popleft()
        if not self._admitted and (not patient or time.monotonic() >= self._look_for_turns_at):
            self._admitted.extend(
                filter(self._in_line.get, hooks.only(LimitGates).admitted_calls(self._pass.run.run_id))
            )
            self._look_for_turns_at = time.monotonic() + _POLL_TURNS
        return self._in_line[self._admitted.popleft()] if self._admitted else None

    def _awaited(self) -> dict[str, int]:
        """The position of the wait on each token."""
        details = {at: json.loads(self._paused[fiber].entry.detail or "") for at, fiber in self._listeners.items()}
        return {token: at for at, detail in details.items() for token in detail.get("tokens", ())}

    def _first_timer(self) -> tuple[float, Fiber | None]:
        timers = [(moment, fiber) for fiber, each in self._paused.items() if (moment := each.entry.wake_at) is not None]
        return min(timers, key=lambda timer: timer[0], default=(inf, None))

    def seconds_to_next_look(self) -> float:
        to_timer = (self._first_timer()[0] - self._pass.clock.estimate()) / instants.SECOND
        look_at = min(self._look_at if self._listeners else inf, self._look_for_turns_at if self._in_line else inf)
        # Not at once, since the estimate runs a little ahead of the clock that decides.
        return max(min(to_timer, look_at - time.monotonic()), 0.001)

    def suspension(self) -> Outcome:
        pauses, (moment, timer) = list(self._paused.values()), self._first_timer()
        more = f" and {len(pauses) - _NOTES} more" if len(pauses) > _NOTES else ""
        # A cluster claims the whole run, so its steps are sent one at a time.
        send = next((each.after_commit for each in pauses if each.after_commit), None)
        note = ", ".join(each.note for each in pauses[:_NOTES]) + more
        return outcomes.dispatched(self._pass.run, outcomes.suspended(note, int(moment) if timer else None), send)
