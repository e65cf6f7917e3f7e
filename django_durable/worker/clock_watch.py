"""Notices when the database's clock jumps, by comparing it with this process's monotonic clock."""

import time
from typing import NamedTuple

from django_durable import conf, instants

_NEVER = 2**62
# After a jump of more seconds than this, the clock is not trusted for _DISTRUST_SECONDS.
_LARGE_JUMP_SECONDS = 600
_DISTRUST_SECONDS = 10


class _Reading(NamedTuple):
    """The database's time, which was read between two moments of the monotonic clock."""

    now: int
    asked_at: float
    answered_at: float


class ClockWatch:
    def __init__(self) -> None:
        # A lease that is renewed in time outlasts a jump of this many seconds.
        self._tolerance = conf.get().lease.total_seconds() / 3
        self._last: _Reading | None = None
        self._distrusted_until = 0.0

    @property
    def is_trusted(self) -> bool:
        return time.monotonic() >= self._distrusted_until

    def latest_expected(self) -> int:
        """Return the latest time that the database can show now, unless its clock has jumped."""
        if self._last is None:
            return _NEVER
        return self._last.now + round((time.monotonic() - self._last.asked_at + self._tolerance) * instants.SECOND)

    def note(self, now: int, asked_at: float) -> float:
        """Take a reading. Return by how many seconds the clock has jumped since the last, forward or back, or 0."""
        last = self._last
        self._last = _Reading(now, asked_at, time.monotonic())
        if last is None:
            return 0
        passed = (now - last.now) / instants.SECOND
        forward = passed - (self._last.answered_at - last.asked_at)
        back = passed - (asked_at - last.answered_at)
        if forward > self._tolerance:
            if forward > _LARGE_JUMP_SECONDS:
                self._distrusted_until = time.monotonic() + _DISTRUST_SECONDS
            return forward
        if back < -self._tolerance:
            self._distrusted_until = 0.0
            return back
        return 0
