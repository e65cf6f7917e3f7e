"""A pass's writes. Every one is fenced by the claim's lease token."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from django.db import DataError, Error, IntegrityError
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import db, log
from django_durable.db import faults, locking
from django_durable.engine.history import Entry
from django_durable.engine.runner import Runner
from django_durable.errors import first_line, message_of
from django_durable.runs import run_sql
from django_durable.runs import store as run_store
from django_durable.runs.leases import Claim
from django_durable.runs.run_sql import FencedWrite, Row

T = TypeVar("T")

# The engine holds a run's row for far less than this. Whoever holds it for longer is in a user's transaction.
_BRIEF = 0.5


class LeaseLost(BaseException):
    """The run was cancelled, or another worker has it."""


class GaveWay(BaseException):
    """An atomic step and the holder of its run's row may be waiting for each other, so the step rolls back."""


class Journal:
    def __init__(self, claim: Claim, runner: Runner, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        self.lease = claim.lease
        # As of the latest look at the run's row.
        self.cancelling = claim.run.cancelling
        # The pass's own thread is in a transaction that holds the run's row.
        self.is_locked = False
        self._run = claim.run
        self._runner = runner

    def record(self, writes: Sequence[tuple[Entry, int]]) -> None:
        rows = [self._row(entry, took) for entry, took in writes]
        if not self.try_write(run_sql.record, rows):
            self.persist(lambda: run_sql.record(rows, aware=True))
        if self.lease.crashes:
            self._forgive_crashes()

    def record_last(self, entry: Entry, took: int) -> None:
        """At the end of an atomic step's transaction. That is against the lock order, so it waits on no lock."""
        row, since = self._row(entry, took), time.monotonic()
        aware = self.cancelling
        try:
            while not run_sql.record([row], aware=aware):
                self._held(run_sql.holds(**self.lease.fence()))
                if aware == self.cancelling:
                    self.lease.stalled_since = since
                    waited = time.monotonic() - since
                    is_leaving = self._runner.stopping and not self._runner.keeps_trying(waited)
                    if is_leaving or (waited > _BRIEF and locking.is_blocking_others()):
                        raise GaveWay
                    time.sleep(min(0.001 + waited, 0.05))
                aware = self.cancelling
        finally:
            self.lease.stalled_since = None
        if self.lease.crashes:
            run_store.forgive_crashes(self.lease.run_id)

    def _row(self, entry: Entry, took: int) -> Row:
        return {
            **self.lease.fence(),
            **entry.place(),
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

    def _forgive_crashes(self) -> None:
        self.persist(lambda: run_store.forgive_crashes(self.lease.run_id))
        self.lease.crashes = 0

    def try_write(self, write: FencedWrite, rows: list[Row]) -> bool:
        """The quick way, in one statement. False means that `persist` has to find out why not."""
        if self._connection.in_atomic_block:
            return bool(write(rows))
        try:
            return self._runner.submit(self.lease, write, rows)
        except Error as error:
            faults.recover(error)
            return False

    def persist(self, work: Callable[[], T]) -> T:
        """Do `work` with the run locked. It outlasts any fault, so that a finished step need not run again."""
        since, failures = time.monotonic(), 0
        while True:
            try:
                with self.fenced():
                    return work()
            except Error as error:
                failures += 1
                hopeless = db.in_transaction() or isinstance(error, DataError | IntegrityError)
                # Someone's open transaction is no fault, and only a stop is reason not to outwait it.
                outwaits = faults.is_lock_timeout(error) and not self._runner.stopping
                if hopeless or not (outwaits or self._runner.keeps_trying(time.monotonic() - since)):
                    raise
                if failures == 10:
                    reason = first_line(message_of(error))
                    log.event(self._run, "cannot be recorded yet, and keeps trying: %s", reason, level=logging.WARNING)
                faults.recover(error)
                time.sleep(min(0.02 * 2 ** min(failures, 8), 2))

    @contextmanager
    def fenced(self) -> Iterator[int]:
        """A transaction that holds the run's row. It yields the time."""
        lease = self.lease
        with locking.engine_transaction():
            lease.stalled_since = time.monotonic()
            try:
                rows = run_sql.lock(**lease.fence())
            finally:
                lease.stalled_since = None
            was_locked, self.is_locked = self.is_locked, True
            try:
                yield self._held(rows)
            finally:
                self.is_locked = was_locked

    def is_cancelled(self, *, undoing: bool) -> bool:
        """Whether the run is known to be cancelled or lost. Any thread may ask."""
        try:
            return self._runner.submit(self.lease, run_sql.lost, [{**self.lease.fence(), "aware": undoing}])
        except Error as error:
            faults.recover(error)
            return False

    def is_vouched_for(self) -> bool:
        return not self._connection.in_atomic_block and self._runner.vouches_for(self.lease)

    def confirm(self) -> None:
        """A worker that was paused, or whose run was cancelled meanwhile, must start no step."""
        while True:
            asked_at = time.monotonic()
            self._held(run_sql.holds(**self.lease.fence()))
            if not self.lease.may_have_lapsed(asked_at):
                return

    def _held(self, rows: list[tuple[bool, int]]) -> int:
        if not rows:
            raise LeaseLost
        self.cancelling, now = bool(rows[0][0]), rows[0][1]
        return now
