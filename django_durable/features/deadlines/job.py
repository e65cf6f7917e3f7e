"""The periodic job that stops runs at their deadlines, whatever they are doing."""

import time

from django.db import Error

from django_durable import instants
from django_durable.db import columns, faults, locking
from django_durable.db.dialects import Dialect
from django_durable.features.deadlines import expiry
from django_durable.log import logger
from django_durable.runs.periodic_jobs import PeriodicJob, WorkerState

# How many runs are stopped between one claim and the next.
_BATCH = 20
# How long to wait for a lock on a run's descendant, which a user's transaction may hold. The worker claims no run
# meanwhile.
_LOCK_WAIT_MILLISECONDS = 50
# How soon to try a run again that was locked.
_RETRY_SECONDS = 0.5
_UNREADABLE_RETRY_SECONDS = 60


class DeadlineJob(PeriodicJob):
    """Finds the deadlines that have come."""

    def __init__(self) -> None:
        # When to try again each run that was locked or could not be read, on the monotonic clock.
        self._retry_at: dict[str, float] = {}

    def next_time_sql(self, sql: Dialect) -> str:
        return """(
            SELECT deadline_at FROM durable_runs
            WHERE deadline_at IS NOT NULL AND ended_at IS NULL AND expired IS NULL ORDER BY deadline_at LIMIT 1)"""

    def run_in_worker(self, now: int, next_time: int | None, worker: WorkerState) -> int | None:
        if next_time is None or next_time > now:
            return next_time
        # This does not hold the write lock. On SQLite a large map is cancelled in batches, between which leases have to
        # be renewed.
        if worker.trusts_clock and self._expire_batch(now):
            return now
        return now + round(_RETRY_SECONDS * instants.SECOND)

    def run_in_tick(self, now: int, next_time: int | None, *, is_idle: bool) -> bool:
        return next_time is not None and next_time <= now and self._expire_batch(now)

    def next_time_after(self, now: int) -> int | None:
        deadline = expiry.pending().filter(deadline_at__gt=now).values_list("deadline_at", flat=True).first()
        return deadline and instants.from_datetime(deadline)

    def _expire_batch(self, now: int) -> bool:
        """Try to stop some of the runs, each in a transaction of its own. Return whether any was stopped."""
        self._retry_at = {run_id: at for run_id, at in self._retry_at.items() if at > time.monotonic()}
        due = expiry.pending().filter(deadline_at__lte=now).exclude(pk__in=list(self._retry_at))
        has_stopped_any = False
        for run_id in list(due.values_list("pk", flat=True)[:_BATCH]):
            try:
                if _try_to_expire(run_id):
                    has_stopped_any = True
                else:
                    self._retry_at[run_id] = time.monotonic() + _RETRY_SECONDS
            except columns.READ_ERRORS as error:
                logger.error("Run %r could not be stopped at its deadline: %s", run_id, error)
                self._retry_at[run_id] = time.monotonic() + _UNREADABLE_RETRY_SECONDS
        return has_stopped_any


def _try_to_expire(run_id: str) -> bool:
    """Stop the run, unless it or one of its descendants is locked. Return whether it was stopped."""
    try:
        with locking.engine_transaction(lock_timeout=_LOCK_WAIT_MILLISECONDS):
            return expiry.expire(run_id)
    except Error as error:
        if not faults.is_lock_timeout(error):
            raise
        return False
