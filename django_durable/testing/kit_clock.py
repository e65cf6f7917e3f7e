"""The test kit's clock, which shares time-machine with the test's own travels."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import time_machine

from django_durable import instants
from django_durable.errors import ConfigError

_SECOND_NS = 1_000_000_000


class KitClock:
    """time-machine keeps a stack of travellers, and only the top one tells the time."""

    def __init__(self, at: int | None) -> None:
        self._began = time.monotonic_ns()
        self._hidden = [(each, each.time_ns()) for each in time_machine.traveller_stack]
        # Whole seconds are exact as a timestamp. Given a datetime, time-machine would change the process's time zone.
        self._travel = time_machine.travel(timedelta() if at is None else at // instants.SECOND, tick=False)
        self._own = self._travel.start()
        if at is not None:
            self.move_to(at)

    def stop(self) -> None:
        # stop() ends the top traveller, which may be one that the test began later and still uses.
        time_machine.traveller_stack.sort(key=lambda each: each is self._own)
        self._travel.stop()

    def move_to(self, instant: int) -> None:
        time_machine.traveller_stack[-1].shift(timedelta(microseconds=instant - _reading()))

    @contextmanager
    def standing_still(self) -> Iterator[None]:
        """Under a traveller that ticks, two sleeps of an hour would not fit into two hours."""
        if time_machine.traveller_stack[-1] is self._own:
            yield
            return
        still = time_machine.travel(timedelta(), tick=False)
        still.start()
        try:
            yield
        finally:
            reached = _reading()
            still.stop()
            self.move_to(reached)

    def check_hidden_travellers(self) -> None:
        """Moving a traveller that began before the kit would otherwise do nothing, silently."""
        ticked = time.monotonic_ns() - self._began
        for traveller, reading in self._hidden:
            if not -_SECOND_NS < traveller.time_ns() - reading < ticked + _SECOND_NS:
                raise ConfigError(
                    "The test moved a time_machine traveller that began before the Harness, which hides it. "
                    "Pin the date with Harness(at=...), and move it with advance()."
                )


def _reading() -> int:
    return time.time_ns() // 1000
