"""The connections of the worker's own threads, and what they do together when the database fails."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from django.db import Error, connections

from django_durable import conf, db
from django_durable.db import faults
from django_durable.errors import first_line, message_of
from django_durable.log import logger
from django_durable.worker.connection_pool import ConnectionPool

_LONGEST_BACKOFF = 5.0


class Outage:
    """Tracks a failure of the database. Logs its start and its end once each, however many threads notice."""

    def __init__(self, pool: ConnectionPool) -> None:
        self.pool = pool
        self.longest_pause = min(conf.get().lease.total_seconds() / 3, _LONGEST_BACKOFF)
        # Held around the writes of the worker's own threads. SQLite allows one writer, and makes the others retry after
        # longer and longer sleeps, whereas a lock is handed over at once.
        self.write_lock = threading.Lock() if db.connection().vendor == "sqlite" else nullcontext()
        self._failing: set[WorkerConnection] = set()
        self._grace_until = 0.0
        self._quiet_seconds = 3 * self.longest_pause
        # The earliest time at which to log the end of the failure. None if no failure is in the log.
        self._announce_at: float | None = None
        self._lock = threading.Lock()

    @property
    def is_over(self) -> bool:
        """Whether the database works, and other workers have had time to renew the leases that expired meanwhile."""
        return not self._failing and time.monotonic() >= self._grace_until

    def begin(self, connection: "WorkerConnection", error: Error) -> None:
        with self._lock:
            if not self._failing and self._announce_at is None:
                logger.error("The database failed; retrying until it is back: %s", first_line(message_of(error)))
            self._failing.add(connection)
            # With a full disk, some statements succeed all the time. Only a while without any failure shows the end.
            is_partial = faults.blame_for(error) <= faults.Blame.DOUBTFUL
            self._announce_at = time.monotonic() + (self._quiet_seconds if is_partial else 0)
        # Whatever broke this connection, such as a server that is no longer the primary, may affect them all.
        self.pool.drain()

    def end(self, connection: "WorkerConnection") -> None:
        with self._lock:
            self._failing.remove(connection)
            if not self._failing:
                self.allow_for_renewals(2 * self.longest_pause)

    def announce_if_over(self) -> None:
        """Log the end of a failure, once it has ended for good."""
        if self._announce_at is None:
            return
        with self._lock:
            if self._announce_at is not None and not self._failing and time.monotonic() >= self._announce_at:
                self._announce_at = None
                logger.warning("The database is back.")

    def allow_for_renewals(self, seconds: float) -> None:
        """Take over no run for this long, because leases have expired through no fault of their workers."""
        self._grace_until = max(self._grace_until, time.monotonic() + seconds)


class WorkerConnection:
    """The connection of one of the worker's own threads. It runs no user code, and is never part of a pool."""

    def __init__(self, outage: Outage) -> None:
        self.wrapper = outage.pool.wrapper(db.alias(), own=True)
        self.wrapper.inc_thread_sharing()
        self.failures = 0
        # On the monotonic clock. Until then, `use` is not worth trying.
        self.retry_at = 0.0
        self._outage = outage

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Make this the calling thread's connection for the block, and close it afterwards."""
        connections[self.wrapper.alias] = self.wrapper
        try:
            yield
        finally:
            self._close()
            connections.close_all()

    @contextmanager
    def use(self) -> Iterator[None]:
        """Run a block of queries. A database error ends the block, closes the connection and sets `retry_at`."""
        if self.wrapper.is_outdated:
            self._close()
        try:
            yield
        except Error as error:
            self._outage.begin(self, error)
            self._close()
            self.retry_at = time.monotonic() + min(0.05 * 2 ** min(self.failures, 10), self._outage.longest_pause)
            self.failures += 1
        finally:
            self.wrapper.queries_log.clear()

    def has_written(self) -> None:
        """Record a successful write, which ends this connection's outage.

        A read would not do: a standby answers reads.
        """
        if self.failures:
            self.failures = 0
            self._outage.end(self)
        self._outage.announce_if_over()

    def _close(self) -> None:
        with suppress(Error):
            self.wrapper.close()
