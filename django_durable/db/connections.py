"""The configured connection, and transactions on it."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from django.db import OperationalError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import atomic

from django_durable import conf

_SQLITE_PATIENCE = 60


def alias() -> str:
    return conf.get().database


def connection() -> BaseDatabaseWrapper:
    return connections[alias()]


def is_postgres() -> bool:
    return connection().vendor == "postgresql"


def in_transaction() -> bool:
    return connection().in_atomic_block


@contextmanager
def transaction(*, savepoint: bool = True) -> Iterator[None]:
    """A transaction that will write, or a part of the caller's.

    On SQLite it takes the write lock first: a transaction that reads and then writes fails at once if
    another has written meanwhile, whatever the timeout.
    """
    current = connection()
    give_up = 0 if current.in_atomic_block else time.monotonic() + _SQLITE_PATIENCE
    while True:
        try:
            with ExitStack() as opening:
                opening.enter_context(atomic(using=current.alias, savepoint=savepoint))
                if current.vendor == "sqlite":
                    with current.cursor() as cursor:
                        cursor.execute("DELETE FROM durable_schedules WHERE 0")
                opened = opening.pop_all()
            break
        except OperationalError as error:
            if sqlite_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                raise
            time.sleep(0.005)
    with opened:
        yield


def sqlite_code(error: BaseException) -> int:
    return int(getattr(error.__cause__, "sqlite_errorcode", 0)) & 0xFF
