"""A pass's writes. Every one is fenced by the claim's lease token."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from django.db import Error

from django_durable import db
from django_durable.db import faults, run_sql
from django_durable.db.run_sql import FencedWrite, Row
from django_durable.replay.history import Entry
from django_durable.replay.runner import Runner
from django_durable.store import runs
from django_durable.store.claims import Claim

T = TypeVar("T")


class LeaseLost(BaseException):
    """The run was cancelled, or another worker has it."""


class Journal:
    def __init__(self, claim: Claim, runner: Runner) -> None:
        self.lease = claim.lease
        # As of the latest look at the run's row.
        self.cancelling = claim.run.cancelling
        self.runner = runner

    def record(self, entry: Entry, took: int = 0) -> None:
        lease = self.lease
        row = {
            **lease.fence(),
            "position": entry.position,
            "kind": entry.kind,
            "name": entry.name,
            "status": entry.status,
            "result": entry.result,
            "error": entry.error,
            "token": entry.token,
            "detail": entry.detail,
            "attempts": entry.attempts,
            "wake_at": entry.wake_at,
            "took": took,
        }
        if not self.try_write(run_sql.record, row):
            self.persist(lambda: run_sql.record([row], aware=True))
        if lease.crashes:
            self.persist(lambda: runs.forgive_crashes(lease.run_id))
            lease.crashes = 0

    def try_write(self, write: FencedWrite, row: Row) -> bool:
        """The quick way, in one statement. False means that `persist` has to find out why not."""
        if db.in_transaction():
            return bool(write([row]))
        try:
            return self.runner.submit(self.lease, write, row)
        except Error:
            faults.recover()
            return False

    def persist(self, work: Callable[[], T]) -> T:
        """Do `work` with the run locked. It outlasts an outage, so that a finished step need not run again."""
        failures = 0
        while True:
            try:
                with self.fenced():
                    return work()
            except Error as error:
                failures += 1
                if db.in_transaction() or not (db.is_outage(error) and self.runner.keeps_trying(failures)):
                    raise
                faults.recover(suspect_all=True)
                time.sleep(min(0.02 * 2 ** min(failures, 8), 2))

    @contextmanager
    def fenced(self) -> Iterator[int]:
        """A transaction that holds the run's row. It yields the time."""
        lease = self.lease
        with db.transaction():
            lease.stalled_since = time.monotonic()
            try:
                rows = run_sql.lock(**lease.fence())
            finally:
                lease.stalled_since = None
            yield self._held(rows)

    def confirm(self) -> None:
        """A worker that was paused, or whose run was cancelled meanwhile, must start no step."""
        if db.in_transaction() or not self.runner.vouches_for(self.lease):
            self._held(run_sql.holds(**self.lease.fence()))

    def _held(self, rows: list[tuple[bool, int]]) -> int:
        if not rows:
            raise LeaseLost
        self.cancelling, now = rows[0]
        return now
