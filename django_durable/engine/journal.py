"""A pass's writes. Every one is fenced by the claim's lease token."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from django.db import Error

from django_durable import db
from django_durable.db import faults, run_sql
from django_durable.db.run_sql import FencedWrite, Row
from django_durable.engine.claims import Claim
from django_durable.engine.history import Entry
from django_durable.models import Run

T = TypeVar("T")


class LeaseLost(BaseException):
    """The run was cancelled, or another worker has it."""


class Runner:
    """What a pass needs from whoever runs it. This one does everything in the calling thread."""

    stopping = False
    # On a django-q2 cluster: the ticket of the step that it was sent.
    ticket: str | None = None

    def submit(self, claim: Claim, write: FencedWrite, row: Row) -> bool:
        return bool(write([row]))

    def vouches_for(self, claim: Claim) -> bool:
        """Whether the lease is known to be held, so that the pass need not ask."""
        return False

    def keeps_trying(self, failures: int) -> bool:
        return failures < 3


class Journal:
    def __init__(self, claim: Claim, runner: Runner) -> None:
        self.claim = claim
        self.runner = runner

    def record(self, entry: Entry, took: int = 0) -> None:
        claim = self.claim
        row = {
            "run_id": claim.run_id,
            "lease": claim.lease,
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
        if claim.crashes:
            self.persist(lambda: Run.objects.filter(pk=claim.run_id).update(crashes=0))
            claim.crashes = 0

    def try_write(self, write: FencedWrite, row: Row) -> bool:
        """The quick way, in one statement. False means that `persist` has to find out why not."""
        if db.in_transaction():
            return bool(write([row]))
        try:
            return self.runner.submit(self.claim, write, row)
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
        claim = self.claim
        with db.transaction():
            claim.stalled_since = time.monotonic()
            try:
                rows = run_sql.lock(run_id=claim.run_id, lease=claim.lease)
            finally:
                claim.stalled_since = None
            yield self._held(rows)

    def confirm(self) -> None:
        """A worker that was paused, or whose run was cancelled meanwhile, must start no step."""
        if db.in_transaction() or not self.runner.vouches_for(self.claim):
            self._held(run_sql.holds(run_id=self.claim.run_id, lease=self.claim.lease))

    def _held(self, rows: list[tuple[bool, int]]) -> int:
        if not rows:
            raise LeaseLost
        self.claim.cancelling, now = rows[0]
        return now
