"""Tells the database's faults from those of users' code, and puts connections right after them."""

import functools
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import IntEnum
from typing import Any, ParamSpec, TypeVar

from django.db import Error, OperationalError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.utils import DatabaseErrorWrapper
from django.dispatch import receiver

from django_durable.db import drivers
from django_durable.db.connections import alias, sqlite_code
from django_durable.errors import ConfigError

P = ParamSpec("P")
R = TypeVar("R")

_READ_ONLY = "25006"
# A serialization failure, a deadlock, a full disk, no memory, an I/O error.
_POSTGRES_DOUBTFUL = ("40001", "40P01", "53100", "53200", "58030")
_SQLITE_DOUBTFUL = (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL)
_NO_ROOM = ("too many connections", "too many clients", "remaining connection slots")


class Blame(IntEnum):
    CODE = 0
    # A sick server raises it, but so can a query that would fail on any server.
    DOUBTFUL = 1
    # The connection was lost, refused or busy. The same work may well succeed later.
    DATABASE = 2


def blame_for(error: BaseException) -> Blame:
    """Only what was raised on a connection to our own database can be that database's fault."""
    return max((vars(each).get("durable_blame", Blame.CODE) for each in _causes(error, set())), default=Blame.CODE)


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from _causes(member, seen)
        error = error.__cause__ or error.__context__


class _ClassifyingWrapper(DatabaseErrorWrapper):
    """Judges each error as it is raised. By the time that it is caught, Django may have reconnected."""

    wrapper: BaseDatabaseWrapper

    def __exit__(self, *raised: Any) -> None:
        try:
            super().__exit__(*raised)
        except Error as error:
            if self.wrapper.alias == alias():
                vars(error)["durable_blame"] = _classify(self.wrapper, error)
            raise


@receiver(connection_created)
def classify_errors(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    """Let `blame_for` know about this connection's errors. As a receiver, it reaches the threads that steps start."""
    if not isinstance(vars(connection).get("wrap_database_errors"), _ClassifyingWrapper):
        vars(connection)["wrap_database_errors"] = _ClassifyingWrapper(connection)


def _classify(wrapper: BaseDatabaseWrapper, error: Error) -> Blame:
    raw = wrapper.connection
    if wrapper.closed_in_transaction:
        # By the code itself. Had it been lost, the error that said so would have been judged first.
        return Blame.CODE
    if raw is None:
        # It could not connect, unless this is a cursor that outlived connection.close().
        refused = isinstance(error, OperationalError) and "the connection is closed" not in str(error)
        return Blame.DATABASE if refused else Blame.CODE
    if wrapper.vendor == "sqlite":
        code = sqlite_code(error)
        return Blame.DATABASE if code == sqlite3.SQLITE_BUSY else Blame(code in _SQLITE_DOUBTFUL)
    if raw.closed:
        return Blame.DATABASE
    if drivers.sqlstate(error) == _READ_ONLY:
        # Unless one of these is on, it was the code's own SET TRANSACTION READ ONLY.
        return Blame("on" in map(raw.info.parameter_status, ("default_transaction_read_only", "in_hot_standby")))
    return Blame(drivers.sqlstate(error) in _POSTGRES_DOUBTFUL)


def classify_driver_error(error: BaseException, wrapper: BaseDatabaseWrapper) -> None:
    """COPY, streams and the driver's own cursors raise errors that Django never sees."""
    raw = wrapper.connection
    if wrapper.alias == alias() and wrapper.vendor == "postgresql" and raw is not None and raw.closed:
        lost = any(isinstance(each, raw.OperationalError) for each in _causes(error, set()))
        if lost and not wrapper.closed_in_transaction:
            vars(error)["durable_blame"] = Blame.DATABASE


def is_lock_timeout(error: BaseException) -> bool:
    return drivers.sqlstate(error) == "55P03"


def is_refusal_for_room(error: BaseException) -> bool:
    """An error while connecting has no SQLSTATE, so only its words tell."""
    return any(words in str(error) for words in _NO_ROOM)


def lacks_tables(error: BaseException) -> bool:
    missing = drivers.sqlstate(error) == "42P01" or "no such table" in str(error)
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


def recover(error: BaseException) -> None:
    """Close this thread's connections that are of no more use, so that the next query opens new ones."""
    # A session can answer, and yet be read-only after a failover, or have lost its way to our tables.
    is_unfit = any(drivers.sqlstate(each) in (_READ_ONLY, "42P01", "42501") for each in _causes(error, set()))
    for each in connections.all(initialized_only=True):
        if each.in_atomic_block or each.connection is None:
            continue
        if (is_unfit and each.alias == alias()) or not each.is_usable():
            with suppress(Error):
                each.close()
