"""The thread that renews the worker's leases and its row, and commits the writes of many passes in one statement."""

import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from itertools import pairwise
from math import inf
from queue import Empty, SimpleQueue

from django.db import Error

from django_durable import conf, instants
from django_durable.db import locking
from django_durable.log import logger
from django_durable.runs import claims
from django_durable.runs.leases import Lease
from django_durable.runs.run_sql import FencedWrite, Row, finish, lost
from django_durable.worker.batch_window import ENOUGH, gather
from django_durable.worker.connections import Outage, WorkerConnection
from django_durable.worker.presence import Presence
from django_durable.worker.running_passes import RunningPasses


class Write:
    __slots__ = ("answered", "lease", "made", "next", "rows", "statement")

    def __init__(self, lease: Lease, statement: FencedWrite, rows: list[Row]) -> None:
        self.lease = lease
        self.statement = statement
        self.rows = rows
        self.made = False
        self.next: Write | None = None
        self.answered = threading.Lock()
        self.answered.acquire()


class Writer:
    def __init__(self, slots: RunningPasses, outage: Outage, presence: Presence) -> None:
        self._presence = presence
        self._slots = slots
        self._outage = outage
        self._connection = WorkerConnection(outage)
        self._beat = conf.get().lease.total_seconds() / 3
        self._beat_at = time.monotonic()
        self._waiting: deque[Write] = deque()
        self._wakeup: SimpleQueue[None] = SimpleQueue()
        self._stopping = self._gathering = False

    def submit(self, lease: Lease, statement: FencedWrite, rows: list[Row]) -> bool:
        """From a pass's thread. Returns whether the write has been committed; if not, the pass finds out why."""
        write = Write(lease, statement, rows)
        self._waiting.append(write)
        if not self._gathering or self._missing() == 0:
            self._gathering = True
            self._wakeup.put(None)
        write.answered.acquire()
        if write.next:
            write.next.answered.release()
        return write.made

    def stop(self) -> None:
        self._stopping = True
        self._wakeup.put(None)

    def run(self) -> None:
        with self._connection.installed():
            while not self._stopping:
                writes = self._receive()
                if time.monotonic() >= self._connection.retry_at:
                    with self._connection.use(), self._outage.turn:
                        self._keep_leases()
                        self._commit(writes)
                _answer(writes)
                # After the answers, so that no pass waits for it.
                if time.monotonic() >= self._presence.due_at and not self._connection.failures:
                    with self._connection.use(), self._outage.turn:
                        self._presence.keep()
            # If this fails, the row expires by itself.
            with suppress(Error):
                self._presence.leave()

    @property
    def is_well(self) -> bool:
        return not self._connection.failures and self._presence.is_kept

    def _receive(self) -> list[Write]:
        wake_at = self._connection.retry_at if self._connection.failures else min(self._beat_at, self._presence.due_at)
        with suppress(Empty):
            self._wakeup.get(timeout=max(wake_at - time.monotonic(), 0))
            gather(self._missing, self._pause)
        while not self._wakeup.empty():
            self._wakeup.get()
        # In this order, or a write could come too late for this batch and yet not ring for the next.
        self._gathering = False
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    def _missing(self) -> int:
        return min(len(self._slots), ENOUGH) - len(self._waiting)

    def _pause(self, seconds: float) -> None:
        with suppress(Empty):
            self._wakeup.get(timeout=seconds)

    def _keep_leases(self) -> None:
        # Even with no lease, so that it has its connection before the passes take what the server has left.
        if self._connection.wrapper.connection is None:
            self._connection.wrapper.ensure_connection()
            locking.wait_briefly_for_locks()
        now = time.monotonic()
        if now < self._beat_at and not self._connection.failures:
            return
        leases = self._slots.leases()
        if leases and now > self._beat_at + self._beat and not self._connection.failures:
            self._report_lateness(now)
        self._beat_at = now + self._beat
        claims.renew_features(self._slots.superseded())
        if leases or self._connection.failures:
            claims.renew(leases)
            self._connection.has_written()

    def _report_lateness(self, now: float) -> None:
        logger.warning(
            "The heartbeat is %.1f s late, so other workers may take over this one's runs. Steps under way: %s. "
            "Unless the host or the database stalled, one of them holds Python's GIL, as a long call into C can. "
            'Run that work in a subprocess, or raise DURABLE["LEASE"].',
            now - self._beat_at,
            ", ".join(map(repr, self._slots.activities.steps_since(self._beat_at))) or "none",
        )

    def _commit(self, writes: list[Write]) -> None:
        by_statement: dict[FencedWrite, list[Write]] = defaultdict(list)
        for write in writes:
            # Answers come by run. A pass whose run this worker has since claimed again must not get the newer one's.
            if self._slots.holds(write.lease):
                by_statement[write.statement].append(write)
            elif write.statement is lost:
                write.made = True
        for statement, batch in by_statement.items():
            asked_at = time.monotonic()
            made = statement([row for write in batch for row in write.rows])
            for write in batch:
                if (lease := write.lease).run_id in made:
                    write.made = True
                    if statement is not lost:
                        lease.confirmed_at = asked_at
                    if statement is finish:
                        due_in = made[lease.run_id]
                        lease.due_again_at = inf if due_in is None else asked_at + due_in / instants.SECOND


def _answer(writes: list[Write]) -> None:
    # Each thread wakes the next. Woken all at once, they would spend their time contending for the GIL.
    for write, following in pairwise(writes):
        write.next = following
    if writes:
        writes[0].answered.release()
