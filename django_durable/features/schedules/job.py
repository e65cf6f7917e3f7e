"""The periodic job that fires schedules."""

from typing import Any

from django_durable import instants
from django_durable.db.dialects import Dialect
from django_durable.features.schedules import firing, statements, store
from django_durable.runs import claims
from django_durable.runs.periodic_jobs import PeriodicJob, WorkerState

# How long a schedule is left alone once it has been found locked by another transaction.
_RETRY_LOCKED = instants.SECOND // 4


class ScheduleJob(PeriodicJob):
    """Fires the schedules that are due. Its times are on the database's clock."""

    def __init__(self) -> None:
        # When a `@workflow(cron=)` is next due.
        self._in_code_at: int | None = 0
        # The poll ignores schedules that are due up to this time. Otherwise a locked schedule would hide the later
        # ones, and make the worker spin.
        self._after = 0

    def next_time_sql(self, sql: Dialect) -> str:
        return statements.next_time(sql)

    def poll_parameters(self) -> dict[str, Any]:
        return {"schedules_after": self._after, "workflow_names": claims.known_names()}

    def run_in_worker(self, now: int, next_time: int | None, worker: WorkerState) -> int | None:
        if not worker.trusts_clock:
            return now + instants.SECOND
        poll_again = False
        if self._in_code_at is not None and now >= self._in_code_at:
            with worker.write_lock:
                has_fired_all = firing.fire_in_code(now)
            self._in_code_at = firing.upcoming_in_code(now) if has_fired_all else now + _RETRY_LOCKED
            poll_again = True
        if next_time is not None and next_time <= now:
            with worker.write_lock:
                self._after = 0 if firing.fire_batch(now) else now
            poll_again = True
        elif self._after and now >= self._after + _RETRY_LOCKED:
            self._after = 0
            poll_again = True
        if poll_again:
            return now
        retry_at = self._after and self._after + _RETRY_LOCKED
        return min(filter(None, [self._in_code_at, next_time, retry_at]), default=None)

    def before_tick(self, now: int) -> None:
        firing.fire(now)

    def after_clock_set_back(self, now: int, was: int) -> int:
        return store.bring_forward(now)

    def next_time_after(self, now: int) -> int | None:
        return firing.upcoming(now)
