"""Wakes workers before their next poll when there is new work. A lost wakeup only delays the work until the poll."""

import time
from math import inf

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import conf
from django_durable.db import clock, drivers
from django_durable.db.connections import connection
from django_durable.log import logger

CHANNEL = "django_durable"
_SQLITE_POLL_INTERVAL = 0.025
# A process notifies at most once in this many seconds. Workers poll again after that long, to find the work whose
# notifications were skipped.
BURST = 0.005
_next_notify_at = 0.0


def notify() -> None:
    """Wake the workers on PostgreSQL, after the current transaction commits if there is one.

    NOTIFY is sent once, and outside the transaction, because it holds a server-wide lock through the commit.
    """
    wrapper = connection()
    if wrapper.vendor != "postgresql" or not conf.get().notify or clock.override:
        return
    if not wrapper.in_atomic_block:
        _send()
    elif not any(callback[1] is _send for callback in wrapper.run_on_commit):
        wrapper.on_commit(_send)


def _send() -> None:
    """Send NOTIFY, unless this process has done so within the last BURST seconds."""
    global _next_notify_at
    now = time.monotonic()
    if now < _next_notify_at:
        return
    _next_notify_at = now + BURST
    try:
        with connection().cursor() as cursor:
            cursor.execute(f"NOTIFY {CHANNEL}")
    except Error as error:
        logger.debug("Workers were not notified, and will poll: %s", error)


class Listener:
    """Listens for wakeups on a connection that also does other work.

    On PostgreSQL it uses LISTEN. On SQLite any commit by another connection counts as a wakeup.
    """

    def __init__(self, wrapper: BaseDatabaseWrapper) -> None:
        wrapper.ensure_connection()
        self._wrapper = wrapper
        self.raw = wrapper.connection
        postgres = wrapper.vendor == "postgresql"
        # The file descriptor to wait on. If it is None, call `has_heard()` every `interval` seconds instead.
        self.socket: int | None = self.raw.fileno() if postgres else None
        self.interval = inf if postgres else _SQLITE_POLL_INTERVAL
        self._data_version = None
        with wrapper.wrap_database_errors:
            self._poll = drivers.listen(self.raw, CHANNEL) if postgres else self._has_changed

    def has_heard(self) -> bool:
        """Return whether a wakeup has arrived since the last call, without waiting."""
        with self._wrapper.wrap_database_errors:
            return self._poll()

    def _has_changed(self) -> bool:
        """Return whether another connection has committed to the SQLite database since the last call."""
        previous = self._data_version
        self._data_version = self.raw.execute("PRAGMA data_version").fetchall()
        return bool(previous != self._data_version)
