"""The connections of the worker's own threads, and what they do together when the database fails."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from django.db import Error, connections

from django_durable import conf, db
from django_durable.errors import first_line, message_of
from django_durable.log import logger
from django_durable.worker.connection_pool import ConnectionPool

_LONGEST_BACKOFF = 5.0


class Outage:
    """Says once that the database has failed, and once that it is back, however many threads notice."""

    def __init__(self, pool: ConnectionPool) -> None:
        self.pool = pool
        self.longest_pause = min(conf.get().lease.total_seconds() / 3, _LONGEST_BACKOFF)
        # SQLite has one writer, and makes the others sleep for ever longer. A lock hands over at once.
        self.turn = threading.Lock() if db.connection().vendor == "sqlite" else nullcontext()
        self._failing: set[WorkerConnection] = set()
        self._calm_until = 0.0
        self._lock = threading.Lock()

    @property
    def is_over(self) -> bool:
        """Other workers' leases ran out during the outage too, so it lasts until they have had time to renew."""
        return not self._failing and time.monotonic() >= self._calm_until

    def begin(self, link: "WorkerConnection", error: Error) -> None:
        with self._lock:
            if not self._failing:
                logger.error("The database failed; retrying until it is back: %s", first_line(message_of(error)))
            self._failing.add(link)
        # Whatever ails this connection, such as a server that is no longer the primary, may ail them all.
        self.pool.drain()

    def end(self, link: "WorkerConnection") -> None:
        with self._lock:
            self._failing.remove(link)
            if not self._failing:
                logger.warning("The database is back.")
                self._calm_until = time.monotonic() + 2 * self.longest_pause


class WorkerConnection:
    """One thread's connection, which runs no code of users and is never part of a pool."""

    def __init__(self, outage: Outage) -> None:
        self.wrapper = outage.pool.wrapper(db.alias(), own=True)
        self.wrapper.inc_thread_sharing()
        self.failures = 0
        # On the monotonic clock. Until then, `use` is not worth trying.
        self.retry_at = 0.0
        self._outage = outage

    @contextmanager
    def installed(self) -> Iterator[None]:
        connections[self.wrapper.alias] = self.wrapper
        try:
            yield
        finally:
            self._close()
            connections.close_all()

    @contextmanager
    def use(self) -> Iterator[None]:
        """The block ends early if the database fails."""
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
        """Only a write shows that the database is back: a standby answers reads."""
        if self.failures:
            self.failures = 0
            self._outage.end(self)

    def _close(self) -> None:
        with suppress(Error):
            self.wrapper.close()
