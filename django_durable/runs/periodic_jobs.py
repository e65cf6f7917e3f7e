"""The work that a worker and `tick()` do besides passes, such as routing signals and firing schedules."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from django_durable import hooks
from django_durable.db.dialects import Dialect


class WorkerState(NamedTuple):
    """What a job needs to know of the worker that runs it."""

    # Hold this around each write. On SQLite it keeps the worker's own threads from contending for the database.
    write_lock: AbstractContextManager[object]
    # False just after an outage, when other workers' leases have expired through no fault of theirs.
    may_take_over: bool
    # False just after the clock has jumped far ahead, which may be a mistake that is about to be corrected.
    trusts_clock: bool


class PeriodicJob:
    """Base class for work that is checked for at each poll.

    A feature lists an instance in its `HOOKS`. Each worker makes its own instance, so a job may keep state.
    """

    def next_time_sql(self, sql: Dialect) -> str:
        """Return an SQL expression for when the job next has work, or NULL. It is part of each poll's statement."""
        raise NotImplementedError

    def poll_parameters(self) -> dict[str, Any]:
        """Return the parameters that `next_time_sql` needs."""
        return {}

    def run_in_worker(self, now: int, next_time: int | None, worker: WorkerState) -> int | None:
        """Do a batch of the work that is due, and return when to poll again. `now` means at once."""
        raise NotImplementedError

    def before_tick(self, now: int) -> None:
        """Do the work that `tick()` does once, before its passes."""

    def run_in_tick(self, now: int, next_time: int | None, *, is_idle: bool) -> bool:
        """Do the work that is due, and return whether to poll again. `is_idle` means that the poll claimed no run."""
        return False

    def after_clock_set_back(self, now: int, was: int) -> int:
        """Correct the times that were stored while the clock ran ahead, up to `was`. Return how many rows changed."""
        return 0

    def next_time_after(self, now: int) -> int | None:
        """Return the next time at which the test kit's clock has to stop for this job."""
        return None


def new_jobs() -> list[PeriodicJob]:
    """Return a fresh instance of each installed job."""
    return [type(each)() for each in hooks.of(PeriodicJob)]
