"""Tells the database's faults from the workflow's, and puts connections right after either."""

import functools
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import ParamSpec, TypeVar

from django.db import Error, InterfaceError, OperationalError, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable.db.connections import alias, connection, sqlite_code
from django_durable.errors import ConfigError
from django_durable.log import logger

P = ParamSpec("P")
R = TypeVar("R")

_SQLITE_OUTAGES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN)
# Connection lost, deadlock or serialization, out of resources, shutdown, I/O, read-only after a failover.
_POSTGRES_OUTAGES = ("08", "40", "53", "57P", "58", "25006")
# libpq's PQTRANS_INTRANS and PQTRANS_INERROR.
_OPEN, _FAILED = 2, 3


def is_outage(error: BaseException) -> bool:
    """Whether our database was down, busy or cut off, so that the same work may succeed later."""
    if any(each.errors_occurred and each.alias != alias() for each in connections.all(initialized_only=True)):
        return _is_passing(error) and connection().errors_occurred
    return _is_passing(error)


def _is_passing(error: BaseException) -> bool:
    link: BaseException | None = error
    for _ in range(10):
        if link is None:
            break
        if isinstance(link, Error) and (driver := link.__cause__):
            if sqlite_code(link) in _SQLITE_OUTAGES:
                return True
            state = getattr(driver, "sqlstate", "")
            if state is None and isinstance(link, OperationalError | InterfaceError):
                return True
            if state and state.startswith(_POSTGRES_OUTAGES):
                return True
        link = link.__cause__ or link.__context__
    return False


def lacks_tables(error: BaseException) -> bool:
    missing = getattr(error.__cause__, "sqlstate", None) == "42P01" or "no such table" in str(error)
    return missing and "durable_" in str(error)


def needs_tables(fn: Callable[P, R]) -> Callable[P, R]:
    """Turn the database's complaint about a missing table into the remedy."""

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return fn(*args, **kwargs)
        except Error as error:
            if not lacks_tables(error):
                raise
            option = "" if alias() == "default" else f" --database {alias()}"
            raise ConfigError(
                f"The tables of django_durable do not exist yet. Run `manage.py migrate{option}`."
            ) from error

    return call


def recover(*, suspect_all: bool = False) -> None:
    """Close this thread's broken connections, so that the next query opens new ones."""
    for each in connections.all(initialized_only=True):
        if each.in_atomic_block or not (suspect_all or each.errors_occurred):
            continue
        if each.connection is not None and not each.is_usable():
            with suppress(Error):
                each.close()
        each.errors_occurred = False


def return_to_pool() -> None:
    """A pool is usually smaller than a worker's number of threads, so only the poller keeps its connection."""
    for each in connections.all(initialized_only=True):
        if each.settings_dict["OPTIONS"].get("pool") and not each.in_atomic_block:
            with suppress(Error):
                each.close()


@contextmanager
def contained(watched: list[BaseDatabaseWrapper]) -> Iterator[None]:
    """Keep a step from leaving a transaction open, or from breaking the test's."""
    savepoints = [(each, each.savepoint() if each.in_atomic_block else None) for each in watched]
    try:
        yield
    finally:
        for each, savepoint in savepoints:
            if savepoint:
                if each.needs_rollback or _state(each) == _FAILED:
                    each.needs_rollback = False
                    each.savepoint_rollback(savepoint)
                each.savepoint_commit(savepoint)
            elif each.connection is not None and (not each.autocommit or _state(each) in (_OPEN, _FAILED)):
                _abandon_transaction(each)


def _state(each: BaseDatabaseWrapper) -> int:
    if each.vendor == "postgresql":
        return int(each.connection.info.transaction_status)
    return _OPEN if each.vendor == "sqlite" and each.connection.in_transaction else 0


def _abandon_transaction(each: BaseDatabaseWrapper) -> None:
    logger.warning("A step left a transaction open on %r. It was rolled back; use `with atomic():`.", each.alias)
    each.in_atomic_block = each.needs_rollback = False
    each.savepoint_ids.clear()
    each.atomic_blocks.clear()
    try:
        each.rollback()
        each.set_autocommit(True)
    except Error:
        each.close()
