"""The test kit's clock. It is built on time-machine, which the test may also be using itself."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import time_machine

from django_durable import instants
from django_durable.errors import ConfigError

_SECOND_NS = 1_000_000_000


class KitClock:
    """Freezes time at `at`, or else at the current time, until `stop()`.

    time-machine keeps a stack of travellers, and only the top one sets the time. This clock pushes one, which hides any
    that the test started earlier.
    """

    def __init__(self, at: int | None) -> None:
        self._began = time.monotonic_ns()
        self._hidden = [(each, each.time_ns()) for each in time_machine.traveller_stack]
        # Whole seconds are exact as a timestamp. Given a datetime, time-machine would change the process's time zone.
        self._travel = time_machine.travel(timedelta() if at is None else at // instants.SECOND, tick=False)
        self._traveller = self._travel.start()
        if at is not None:
            self.move_to(at)

    def stop(self) -> None:
        """End this clock's traveller, and leave the test's own travellers running."""
        # Move our traveller to the top first. time-machine stops the top one, which may be one that the test still
        # uses.
        time_machine.traveller_stack.sort(key=lambda each: each is self._traveller)
        self._travel.stop()

    def move_to(self, instant: int) -> None:
        """Shift the top traveller so that the time is `instant`, in microseconds since the epoch."""
        time_machine.traveller_stack[-1].shift(timedelta(microseconds=instant - _now()))

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Keep the clock from ticking during the block, even if the test has started a traveller that ticks.

        On a ticking clock, two sleeps of an hour would not fit into an advance of two hours.
        """
        if time_machine.traveller_stack[-1] is self._traveller:
            yield
            return
        frozen_travel = time_machine.travel(timedelta(), tick=False)
        frozen_travel.start()
        try:
            yield
        finally:
            reached = _now()
            frozen_travel.stop()
            self.move_to(reached)

    def check_hidden_travellers(self) -> None:
        """Raise ConfigError if the test has moved a traveller that this clock hides, since that has no effect."""
        elapsed = time.monotonic_ns() - self._began
        for traveller, time_at_start in self._hidden:
            if not -_SECOND_NS < traveller.time_ns() - time_at_start < elapsed + _SECOND_NS:
                raise ConfigError(
                    "The test moved a time_machine traveller that began before the Harness, which hides it. "
                    "Pin the date with Harness(at=...), and move it with advance()."
                )


def _now() -> int:
    """Return the time on the top traveller, in microseconds since the epoch."""
    return time.time_ns() // 1000
