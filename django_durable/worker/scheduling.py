"""Decides, at each of the claimer's looks, whether schedules are to be fired."""

from contextlib import AbstractContextManager

from django_durable import instants
from django_durable.store import schedules

# How long a schedule is left alone once it has been found in someone else's transaction.
_HELD = instants.SECOND // 4


class Scheduling:
    """Its times are on the database's clock."""

    def __init__(self, turn: AbstractContextManager[object]) -> None:
        self._turn = turn
        self._in_code_at: int | None = 0
        # The poll looks past this time. Else a held schedule would hide those behind it, and make the worker spin.
        self.after = 0

    def look(self, now: int, next_at: int | None) -> int | None:
        """Fire what is due, or a batch of it, given the poll's `next_at`. Returns when to look again."""
        again = False
        if self._in_code_at is not None and now >= self._in_code_at:
            with self._turn:
                served = schedules.fire_in_code(now)
            self._in_code_at, again = schedules.upcoming_in_code(now) if served else now + _HELD, True
        if next_at is not None and next_at <= now:
            with self._turn:
                self.after, again = 0 if schedules.fire_batch(now) else now, True
        elif self.after and now >= self.after + _HELD:
            self.after, again = 0, True
        if again:
            return now
        return min(filter(None, [self._in_code_at, next_at, self.after and self.after + _HELD]), default=None)
