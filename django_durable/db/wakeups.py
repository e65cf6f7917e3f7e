"""Tells workers that there is work, ahead of their next poll. Nothing depends on the news arriving."""

import time
from math import inf

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import conf
from django_durable.db import clock, drivers
from django_durable.db.connections import connection
from django_durable.log import logger

CHANNEL = "django_durable"
_SQLITE_INTERVAL = 0.025
# A process notifies at most once in this many seconds. Workers look again when that time is up, for the rest.
BURST = 0.005
_quiet_until = 0.0


def notify() -> None:
    """Once per transaction, and after it: NOTIFY holds a server-wide lock through the commit."""
    current = connection()
    if current.vendor != "postgresql" or not conf.get().notify or clock.override:
        return
    if not current.in_atomic_block:
        _send()
    elif not any(callback[1] is _send for callback in current.run_on_commit):
        current.on_commit(_send)


def _send() -> None:
    global _quiet_until
    if (now := time.monotonic()) < _quiet_until:
        return
    _quiet_until = now + BURST
    try:
        with connection().cursor() as cursor:
            cursor.execute(f"NOTIFY {CHANNEL}")
    except Error as error:
        logger.debug("Workers were not notified, and will poll: %s", error)


class Listener:
    """Hears of other connections' commits, on a connection that also does other work."""

    def __init__(self, current: BaseDatabaseWrapper) -> None:
        current.ensure_connection()
        self._current, self.raw = current, current.connection
        postgres = current.vendor == "postgresql"
        # To wait on. Where there is none, ask every `interval` seconds.
        self.socket: int | None = self.raw.fileno() if postgres else None
        self.interval = inf if postgres else _SQLITE_INTERVAL
        self._version = None
        with current.wrap_database_errors:
            self._ask = drivers.listen(self.raw, CHANNEL) if postgres else self._has_changed

    def has_heard(self) -> bool:
        with self._current.wrap_database_errors:
            return self._ask()

    def _has_changed(self) -> bool:
        seen, self._version = self._version, self.raw.execute("PRAGMA data_version").fetchall()
        return bool(seen != self._version)
