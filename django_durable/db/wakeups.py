"""Tells workers that there is work, ahead of their next poll. Nothing depends on the news arriving."""

import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing

from django.db import Error

from django_durable import conf
from django_durable.db import clock
from django_durable.db.connections import connection, is_postgres
from django_durable.log import logger

_CHANNEL = "django_durable"
_SQLITE_INTERVAL = 0.025
# A process notifies at most once in this many seconds. Workers look again when that time is up, for the rest.
_BURST = 0.005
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
    _quiet_until = now + _BURST
    try:
        with connection().cursor() as cursor:
            cursor.execute(f"NOTIFY {_CHANNEL}")
    except Error as error:
        logger.debug("Workers were not notified, and will poll: %s", error)


def listen(wake: Callable[[], None], stop: threading.Event) -> None:
    """Call `wake` after other processes' commits, until `stop` is set."""
    while not stop.is_set():
        try:
            (_listen_to_postgres if is_postgres() else _watch_sqlite)(wake, stop)
        except connection().Database.Error as error:  # type: ignore[attr-defined]
            logger.debug("Not listening for work, only polling: %s", error)
            stop.wait(1)


def _listen_to_postgres(wake: Callable[[], None], stop: threading.Event) -> None:
    import psycopg

    # Not one of Django's connections: it could come from a pool, and would go back still listening.
    with psycopg.connect(**connection().get_connection_params(), autocommit=True) as listener:
        listener.execute(f"LISTEN {_CHANNEL}")
        heard = True
        while not stop.is_set():
            in_burst = heard
            heard = bool(list(listener.notifies(timeout=_BURST if in_burst else 0.5, stop_after=1)))
            if heard or in_burst:
                wake()


def _watch_sqlite(wake: Callable[[], None], stop: threading.Event) -> None:
    with closing(sqlite3.connect(**connection().get_connection_params())) as watcher:
        seen = None
        while not stop.wait(_SQLITE_INTERVAL):
            version = watcher.execute("PRAGMA data_version").fetchall()
            if version != seen:
                seen = version
                wake()
