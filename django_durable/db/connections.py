"""The configured connection, and transactions on it."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from django.db import OperationalError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import atomic

from django_durable import conf

SQLITE_LOCK_WAIT_SECONDS = 60


def alias() -> str:
    """Return the alias of the database that holds the engine's tables."""
    return conf.get().database


def connection() -> BaseDatabaseWrapper:
    """Return this thread's connection to the database that holds the engine's tables."""
    return connections[alias()]


def is_postgres() -> bool:
    return connection().vendor == "postgresql"


def in_transaction() -> bool:
    return connection().in_atomic_block


@contextmanager
def transaction(*, savepoint: bool = True) -> Iterator[None]:
    """Open a transaction that will write, or an atomic block inside the caller's transaction.

    On SQLite it takes the write lock first: a transaction that reads and then writes fails at once if another has
    written meanwhile, whatever the timeout.
    """
    wrapper = connection()
    deadline = 0 if wrapper.in_atomic_block else time.monotonic() + SQLITE_LOCK_WAIT_SECONDS
    while True:
        try:
            with ExitStack() as stack, _failing_fast(wrapper):
                stack.enter_context(atomic(using=wrapper.alias, savepoint=savepoint))
                if wrapper.vendor == "sqlite":
                    with wrapper.cursor() as cursor:
                        # This deletes nothing, but takes the write lock.
                        cursor.execute("DELETE FROM durable_schedules WHERE 0")
                open_transaction = stack.pop_all()
            break
        except OperationalError as error:
            if sqlite_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)
    with open_transaction:
        yield


@contextmanager
def _failing_fast(wrapper: BaseDatabaseWrapper) -> Iterator[None]:
    """Have one of a worker's own connections give up on SQLite's write lock at once, so that it soon tries again.

    SQLite itself tries less often the longer it has waited, so a heartbeat could miss every chance.
    """
    if wrapper.vendor != "sqlite" or wrapper.in_atomic_block or not getattr(wrapper, "is_own", False):
        yield
        return
    wrapper.ensure_connection()
    raw = wrapper.connection
    (milliseconds,) = raw.execute("PRAGMA busy_timeout").fetchone()
    raw.execute("PRAGMA busy_timeout = 3")
    try:
        yield
    finally:
        raw.execute(f"PRAGMA busy_timeout = {milliseconds}")


def sqlite_code(error: BaseException) -> int:
    """Return the primary SQLite result code behind one of Django's errors, or 0 if it has none."""
    return int(getattr(error.__cause__, "sqlite_errorcode", 0)) & 0xFF


def in_turns(batch: Callable[[], bool]) -> None:
    """Call `batch`, each time in a transaction of its own, until it returns False.

    On SQLite other writers get a turn in between. They only poll for the lock, so it has to stay free for a while.
    """
    while True:
        with transaction():
            began = time.monotonic()
            has_more = batch()
        if not has_more:
            return
        if not (is_postgres() or in_transaction()):
            time.sleep(time.monotonic() - began)
