"""Writes a pass's checkpoints. Every write is fenced: it takes effect only if the pass still has the lease."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from django.db import DataError, Error, IntegrityError
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import db, log, waiting
from django_durable.db import columns, faults, locking, sessions
from django_durable.engine.history import Entry
from django_durable.engine.runner import Runner
from django_durable.errors import first_line, message_of
from django_durable.runs import run_sql
from django_durable.runs import store as run_store
from django_durable.runs.leases import Claim
from django_durable.runs.run_sql import FencedWrite, Row

T = TypeVar("T")

# Seconds. The engine locks a run's row for far less than this, so a longer lock belongs to a user's transaction.
_LONGEST_ENGINE_LOCK = 0.5


class LeaseLost(BaseException):
    """The run was cancelled, or another worker has it."""


class PossibleDeadlock(BaseException):
    """Rolls back an atomic step that may be deadlocked with the transaction that holds its run's row."""


class Journal:
    """Makes the fenced writes of one claim, and checks that its lease is still held."""

    def __init__(self, claim: Claim, runner: Runner, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        self.lease = claim.lease
        # Whether the run is being cancelled, as of the latest read of its row.
        self.cancelling = claim.run.cancelling
        # The pass's own thread is in a transaction that holds the run's row.
        self.is_locked = False
        self._run = claim.run
        self._runner = runner

    def record(self, writes: Sequence[tuple[Entry, int]]) -> None:
        """Write checkpoints, each paired with how long its work took."""
        rows = [self._row(entry, took) for entry, took in writes]
        if not self.try_write(run_sql.record, rows):
            for row in rows:
                row["result"] = self.upload(row["result"])
            self.persist(lambda: run_sql.record(rows, aware=True))
        if self.lease.crashes:
            self._reset_crashes()

    def record_last(self, entry: Entry, took: int) -> None:
        """Write an atomic step's checkpoint at the end of the step's transaction.

        Locking the run at this point is against the lock order, so this polls instead of waiting for the lock. Raise
        PossibleDeadlock if that may be a deadlock, or if the runner is stopping and will wait no longer.
        """
        row = self._row(entry, took)
        row["result"] = self.upload(row["result"])
        since = time.monotonic()
        knew_of_cancel = self.cancelling
        try:
            while not run_sql.record([row], aware=knew_of_cancel):
                self._check_lease(run_sql.holds(**self.lease.fence()))
                if knew_of_cancel == self.cancelling:
                    # No cancel has arrived, so the write failed because the run's row is locked.
                    self.lease.stalled_since = since
                    waited = time.monotonic() - since
                    is_leaving = self._runner.stopping and not self._runner.keeps_trying(waited)
                    if is_leaving or (waited > _LONGEST_ENGINE_LOCK and locking.is_blocking_others()):
                        raise PossibleDeadlock
                    time.sleep(min(0.001 + waited, 0.05))
                knew_of_cancel = self.cancelling
        finally:
            self.lease.stalled_since = None
        if self.lease.crashes:
            run_store.reset_crashes(self.lease.run_id)

    def note_undo(self) -> None:
        """Record that the run has an undo step."""
        rows = [self.lease.fence()]
        if not self.try_write(run_sql.note_undo, rows):
            self.persist(lambda: run_sql.note_undo(rows, aware=True))

    def _row(self, entry: Entry, took: int) -> Row:
        """Return the parameters of `run_sql.record` for one checkpoint."""
        return {
            **self.lease.fence(),
            **entry.identity_columns(),
            "status": entry.status,
            "result": entry.result,
            "error": entry.error,
            "token": entry.token,
            "detail": entry.detail,
            "attempts": entry.attempts,
            "wake_at": entry.wake_at,
            "seen": entry.seen,
            "began_after": entry.began_after,
            "stamp": entry.stamp,
            "took": took,
        }

    def _reset_crashes(self) -> None:
        """Reset the run's count of crashes, now that it has made progress."""
        self.persist(lambda: run_store.reset_crashes(self.lease.run_id))
        self.lease.crashes = 0

    def try_write(self, write: FencedWrite, rows: list[Row]) -> bool:
        """Try a write in one statement. If this returns False, the caller can use `persist`, which finds out why."""
        # A worker's writer also renews the leases, so it must not wait for the storage.
        if any(columns.is_large(row.get("result")) for row in rows):
            return False
        if self._connection.in_atomic_block:
            return bool(waiting.call_blocking(write, rows))
        try:
            return self._runner.submit(self.lease, write, rows)
        except Error as error:
            faults.recover(error)
            return False

    def upload(self, result: Any) -> Any:
        """Return the result to write. If it is large, write its file first, and retry while the storage is down."""
        return self._keep_trying(lambda: columns.upload(result)) if columns.is_large(result) else result

    def persist(self, work: Callable[[], T]) -> T:
        """Call `work` with the run locked. Retry after database faults, so that a finished step need not run again."""

        def work_locked() -> T:
            with self.fenced():
                return work()

        return self._keep_trying(work_locked)

    @waiting.blocking
    def _keep_trying(self, work: Callable[[], T]) -> T:
        since = time.monotonic()
        failures = 0
        while True:
            try:
                return work()
            except Error as error:
                failures += 1
                cannot_retry = db.in_transaction() or isinstance(error, DataError | IntegrityError)
                # A lock timeout is no fault: wait for the other transaction to end, unless the runner is stopping.
                waits_for_lock = faults.is_lock_timeout(error) and not self._runner.stopping
                if cannot_retry or not (waits_for_lock or self._runner.keeps_trying(time.monotonic() - since)):
                    raise
                if failures == 10:
                    reason = first_line(message_of(error))
                    log.event(self._run, "cannot be recorded yet, and keeps trying: %s", reason, level=logging.WARNING)
                faults.recover(error)
                time.sleep(min(0.02 * 2 ** min(failures, 8), 2))

    @contextmanager
    def fenced(self) -> Iterator[int]:
        """Open a transaction, lock the run's row, and yield the time. Raise LeaseLost if the lease has gone."""
        lease = self.lease
        with locking.engine_transaction():
            lease.stalled_since = time.monotonic()
            try:
                rows = run_sql.lock(**lease.fence())
            finally:
                lease.stalled_since = None
            was_locked = self.is_locked
            self.is_locked = True
            try:
                yield self._check_lease(rows)
            finally:
                self.is_locked = was_locked

    def is_cancelled(self, *, undoing: bool) -> bool:
        """Return whether the run is known to be cancelled, or the lease lost. Any thread may call this."""
        try:
            return self._runner.submit(self.lease, run_sql.lost, [{**self.lease.fence(), "aware": undoing}])
        except Error as error:
            faults.recover(error)
            return False

    def is_vouched_for(self) -> bool:
        """Return whether the runner knows that the lease is held, so that `confirm` can be skipped."""
        return not self._connection.in_atomic_block and self._runner.vouches_for(self.lease)

    def still_allows_step(self) -> bool:
        """Check the lease and the pause again for a step that has waited, and refresh `cancelling`."""
        try:
            if not self.is_vouched_for():
                with sessions.for_engine(db.connection()):
                    self.confirm()
        except (LeaseLost, Error):
            return False
        return not self.lease.is_paused

    @waiting.blocking
    def confirm(self) -> None:
        """Check the lease in the database, and refresh `cancelling`. Raise LeaseLost if the lease has gone.

        A worker that was paused, or whose run was cancelled meanwhile, must not start a step.
        """
        while True:
            asked_at = time.monotonic()
            self._check_lease(run_sql.holds(**self.lease.fence()))
            if not self.lease.may_have_lapsed(asked_at):
                return

    def _check_lease(self, rows: list[tuple[bool, int, bool]]) -> int:
        """Read the result of a lease query: note a cancel or a pause and return the time, or raise LeaseLost."""
        if not rows:
            raise LeaseLost
        self.cancelling = bool(rows[0][0])
        self.lease.is_paused = bool(rows[0][2])
        return rows[0][1]
