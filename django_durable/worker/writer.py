"""The thread that renews the worker's leases and its row, and commits the writes of many passes in one statement."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from queue import Empty, SimpleQueue

from django.db import Error

from django_durable import conf, instants
from django_durable.db import locking
from django_durable.log import logger
from django_durable.runs import claims
from django_durable.runs.leases import Lease
from django_durable.runs.run_sql import FencedWrite, Row, finish, lost, record, renew
from django_durable.waiting import Wakeup
from django_durable.worker.batch_window import ENOUGH, gather
from django_durable.worker.connections import Outage, WorkerConnection
from django_durable.worker.presence import Presence
from django_durable.worker.running_passes import RunningPasses

# A slow database is reported at most once in this many seconds.
_QUIET_SECONDS = 300
# For this many seconds after a fenced write, the lease counts as held, and a step may start without checking it.
_TRUSTED_SECONDS = 0.05


class Write:
    """One pass's request to the writer. The pass waits on `answered`, and then reads `made`."""

    __slots__ = ("answered", "lease", "made", "rows", "statement")

    def __init__(self, lease: Lease, statement: FencedWrite, rows: list[Row]) -> None:
        self.lease = lease
        self.statement = statement
        self.rows = rows
        self.made = False
        self.answered = Wakeup()


class Writer:
    def __init__(
        self, passes: RunningPasses, outage: Outage, presence: Presence, has_stalled_since: Callable[[float], bool]
    ) -> None:
        self._has_stalled_since = has_stalled_since
        self._slowness_reported_at = -inf
        self._presence = presence
        self._passes = passes
        self._outage = outage
        self._connection = WorkerConnection(outage)
        self._heartbeat_interval = conf.get().lease.total_seconds() / 3
        self._heartbeat_at = time.monotonic()
        self._waiting: deque[Write] = deque()
        self._wakeup: SimpleQueue[None] = SimpleQueue()
        self._stopping = False
        self._batch_window_open = False

    def submit(self, lease: Lease, statement: FencedWrite, rows: list[Row]) -> bool:
        """Queue a write, and wait.

        Return whether it was committed; if not, the pass finds out why.
        """
        write = Write(lease, statement, rows)
        self._waiting.append(write)
        if not self._batch_window_open or self._missing() <= 0:
            self._batch_window_open = True
            self._wakeup.put(None)
        write.answered.wait()
        return write.made

    def vouches_for(self, lease: Lease) -> bool:
        """Return whether the lease is held. Unless a write has just shown that, renew it to find out."""
        if time.monotonic() - lease.confirmed_at < _TRUSTED_SECONDS:
            return True
        return self.submit(lease, renew, [lease.renewal()]) and not lease.may_have_lapsed(lease.confirmed_at)

    def stop(self) -> None:
        self._stopping = True
        self._wakeup.put(None)

    def run(self) -> None:
        """Commit batches of writes, renew the leases and update the worker's row, until stopped."""
        with self._connection.installed():
            while not self._stopping:
                writes = self._receive()
                if time.monotonic() >= self._connection.retry_at:
                    with self._connection.use(), self._outage.write_lock:
                        self._keep_leases()
                        self._commit(writes)
                for write in writes:
                    write.answered.set()
                del writes
                # Update the worker's row after the answers, so that no pass waits for that write.
                if time.monotonic() >= self._presence.due_at and not self._connection.failures:
                    with self._connection.use(), self._outage.write_lock:
                        self._presence.keep()
            # If this fails, the row expires by itself.
            with suppress(Error):
                self._presence.leave()

    @property
    def is_healthy(self) -> bool:
        return not self._connection.failures and self._presence.is_kept

    def _receive(self) -> list[Write]:
        """Wait for a write or the next timed task, give other passes a moment to join, and return the batch."""
        wake_at = (
            self._connection.retry_at if self._connection.failures else min(self._heartbeat_at, self._presence.due_at)
        )
        with suppress(Empty):
            self._wakeup.get(timeout=max(wake_at - time.monotonic(), 0))
            gather(self._missing, self._pause)
        while not self._wakeup.empty():
            self._wakeup.get()
        # Clear the flag before taking the writes. Otherwise a write could miss this batch without waking the writer for
        # the next.
        self._batch_window_open = False
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    def _missing(self) -> int:
        """Return how many more writes the batch could wait for."""
        return min(self._passes.count_busy(), ENOUGH) - len(self._waiting)

    def _pause(self, seconds: float) -> None:
        with suppress(Empty):
            self._wakeup.get(timeout=seconds)

    def _keep_leases(self) -> None:
        """Renew the leases if a heartbeat is due, or if the connection is recovering from a failure."""
        # Connect even with no lease to renew, so that the writer has a connection before the passes use up the
        # server's.
        if self._connection.wrapper.connection is None:
            self._connection.wrapper.ensure_connection()
            locking.set_session_lock_timeout()
        now = time.monotonic()
        if now < self._heartbeat_at and not self._connection.failures:
            return
        leases = self._passes.leases()
        if leases and now > self._heartbeat_at + self._heartbeat_interval and not self._connection.failures:
            self._report_lateness(now)
        self._heartbeat_at = now + self._heartbeat_interval
        claims.renew_features(self._passes.superseded())
        if leases or self._connection.failures:
            claims.renew(leases)
            self._connection.has_written()

    def _report_lateness(self, now: float) -> None:
        """Warn of a late heartbeat, and say whether the database or this process was slow."""
        if not self._has_stalled_since(self._heartbeat_at):
            if now - self._slowness_reported_at > _QUIET_SECONDS:
                self._slowness_reported_at = now
                logger.warning(
                    "The heartbeat is %.1f s late, because the database was slow to answer. Other workers may take "
                    "over this one's runs. If you use a pooler such as pgbouncer, its pool may be full.",
                    now - self._heartbeat_at,
                )
            return
        logger.warning(
            "The heartbeat is %.1f s late, so other workers may take over this one's runs. Steps under way: %s. "
            "Unless the host stalled, one of them holds Python's GIL, as a long call into C can. "
            'Run that work in a subprocess, or raise DURABLE["LEASE"].',
            now - self._heartbeat_at,
            ", ".join(map(repr, self._passes.activities.steps_since(self._heartbeat_at))) or "none",
        )

    def _commit(self, writes: list[Write]) -> None:
        """Run each kind of statement once for all of its writes, and mark the writes that were made."""
        by_statement: dict[FencedWrite, list[Write]] = defaultdict(list)
        for write in writes:
            # Results are keyed by run. If this worker has claimed the run again, the old pass must not get the new
            # one's result.
            if self._passes.holds(write.lease):
                by_statement[write.statement].append(write)
            elif write.statement is lost:
                write.made = True
        if renew in by_statement:
            by_statement[renew] += self._renewals_for_next_steps(by_statement[renew])
        for statement, batch in by_statement.items():
            asked_at = time.monotonic()
            made = statement([row for write in batch for row in write.rows])
            for write in batch:
                lease = write.lease
                if lease.run_id in made:
                    write.made = True
                    if statement is record or statement is renew:
                        lease.is_paused = bool(made[lease.run_id])
                        lease.confirmed_at = asked_at
                    if statement is finish:
                        due_in = made[lease.run_id]
                        lease.due_again_at = inf if due_in is None else asked_at + due_in / instants.SECOND

    def _renewals_for_next_steps(self, requested: list[Write]) -> list[Write]:
        """Return renewals for the passes that wait for a sync step slot, so that they need no check of their own.

        A step holds its slot while its lease is checked. So separate checks delay the waiting steps, which then need
        checks too.
        """
        capacity = self._passes.capacity
        if not capacity.steps_take_under(_TRUSTED_SECONDS):
            return []
        # A confirmation that has used half of its time may run out before its pass gets a slot.
        stale_before = time.monotonic() - _TRUSTED_SECONDS / 2
        leases = {share.claim.lease for share in capacity.steps.waiters.copy()} - {write.lease for write in requested}
        return [
            Write(lease, renew, [lease.renewal()])
            for lease in leases
            if lease.confirmed_at < stale_before and self._passes.holds(lease)
        ]
