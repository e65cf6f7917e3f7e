"""Tells database faults from errors in user code, and closes the connections that a fault has left unusable."""

import functools
import re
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

# The SQLSTATE of a write in a read-only transaction.
_READ_ONLY = "25006"
# A serialization failure, a deadlock, a full disk, no memory, an I/O error.
_POSTGRES_DOUBTFUL = ("40001", "40P01", "53100", "53200", "58030")
_IDLE_IN_TRANSACTION = "25P03"
# idle_session_timeout, idle_in_transaction_session_timeout and transaction_timeout.
_SESSION_TIMEOUTS = ("57P05", _IDLE_IN_TRANSACTION, "25P04")
_TIMEOUT_MESSAGE = re.compile("terminating connection due to (idle-session|idle-in-transaction|transaction) timeout")
_SQLITE_DOUBTFUL = (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL)
_CONNECTION_LIMIT_MESSAGES = ("too many connections", "too many clients", "remaining connection slots")


class Blame(IntEnum):
    """What caused an error. A higher value points more strongly at the database."""

    # The code that made the query, or anything else that is not the database.
    CODE = 0
    # An unhealthy server can cause the error, but so can a query that would fail on any server.
    DOUBTFUL = 1
    # The connection was lost or busy. The same work may well succeed later, unless it brings that about itself.
    LIKELY = 2
    # No connection could be had.
    DATABASE = 3


def blame_for(error: BaseException) -> Blame:
    """Return the highest blame recorded on the error or on any of its causes.

    Only an error that was raised on a connection to the engine's database can be that database's fault.
    """
    return max((vars(each).get("durable_blame", Blame.CODE) for each in _causes(error, set())), default=Blame.CODE)


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """Yield the error, its chain of causes and the members of any exception groups, each once."""
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from _causes(member, seen)
        error = error.__cause__ or error.__context__


class _ClassifyingWrapper(DatabaseErrorWrapper):
    """Records the blame on each error as it is raised. By the time it is caught, Django may have reconnected."""

    wrapper: BaseDatabaseWrapper

    def __exit__(self, *raised: Any) -> None:
        try:
            super().__exit__(*raised)
        except Error as error:
            if self.wrapper.alias == alias():
                vars(error)["durable_blame"] = _classify(self.wrapper, error)
            raise


@receiver(connection_created)
def _prepare(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    """Set up every new connection, and so also those of the threads that steps start."""
    classify_errors(connection)
    # By default a SQLite transaction that reads and then writes fails at once if a worker has written meanwhile.
    # One that takes the write lock as it begins waits for its turn instead.
    if connection.vendor == "sqlite" and not vars(connection).get("transaction_mode"):
        with suppress(ConfigError):
            if connection.alias == alias():
                vars(connection)["transaction_mode"] = "IMMEDIATE"


def classify_errors(connection: BaseDatabaseWrapper) -> None:
    """Record the blame on this connection's errors from now on, for `blame_for`."""
    if not isinstance(vars(connection).get("wrap_database_errors"), _ClassifyingWrapper):
        vars(connection)["wrap_database_errors"] = _ClassifyingWrapper(connection)


def _classify(wrapper: BaseDatabaseWrapper, error: Error) -> Blame:
    """Decide the blame for an error that was just raised, from its code and the state of the connection."""
    raw = wrapper.connection
    if wrapper.closed_in_transaction:
        # The code closed the connection itself. A lost connection would have raised an earlier error.
        return Blame.CODE
    if raw is None:
        # Connecting failed, unless the error comes from a cursor that outlived connection.close().
        refused = isinstance(error, OperationalError) and "the connection is closed" not in str(error)
        return Blame.DATABASE if refused else Blame.CODE
    if wrapper.vendor == "sqlite":
        code = sqlite_code(error)
        if code == sqlite3.SQLITE_BUSY:
            return Blame.LIKELY
        return Blame.DOUBTFUL if code in _SQLITE_DOUBTFUL else Blame.CODE
    if raw.closed:
        # The code kept the session idle, or its transaction open, for longer than the server allows.
        return Blame.CODE if _has_timed_out(error) else Blame.LIKELY
    if drivers.sqlstate(error) == _READ_ONLY:
        # Unless one of these settings is on, the cause is the code's own SET TRANSACTION READ ONLY.
        statuses = map(raw.info.parameter_status, ("default_transaction_read_only", "in_hot_standby"))
        return Blame.DOUBTFUL if "on" in statuses else Blame.CODE
    return Blame.DOUBTFUL if drivers.sqlstate(error) in _POSTGRES_DOUBTFUL else Blame.CODE


def _has_timed_out(error: BaseException) -> bool:
    """Return whether the server ended the session for one of its own time limits."""
    # A driver may report the server's last message as text alone.
    return drivers.sqlstate(error) in _SESSION_TIMEOUTS or bool(_TIMEOUT_MESSAGE.search(str(error)))


def blame_idle_timeout_on_database(error: BaseException) -> None:
    """Count an idle timeout as a lost connection. This is for the timeout that the engine sets on its own work."""
    for each in _causes(error, set()):
        is_idle_timeout = drivers.sqlstate(each) == _IDLE_IN_TRANSACTION or "idle-in-transaction timeout" in str(each)
        # Only an error from the engine's database has a blame.
        if is_idle_timeout and "durable_blame" in vars(each):
            vars(each)["durable_blame"] = Blame.LIKELY


def classify_driver_error(error: BaseException, wrapper: BaseDatabaseWrapper) -> None:
    """Blame the database if the error is the driver's report of a lost connection.

    COPY, streams and the driver's own cursors raise errors that Django, and so `classify_errors`, never sees.
    """
    raw = wrapper.connection
    is_engine_postgres = wrapper.alias == alias() and wrapper.vendor == "postgresql"
    if is_engine_postgres and raw is not None and raw.closed:
        lost = any(isinstance(each, raw.OperationalError) for each in _causes(error, set()))
        if lost and not wrapper.closed_in_transaction and not any(map(_has_timed_out, _causes(error, set()))):
            vars(error)["durable_blame"] = Blame.LIKELY


def is_lock_timeout(error: BaseException) -> bool:
    return drivers.sqlstate(error) == "55P03"


def is_too_many_connections(error: BaseException) -> bool:
    """Return whether the server refused a connection because it has too many.

    An error while connecting has no SQLSTATE, so this goes by the message.
    """
    return any(words in str(error) for words in _CONNECTION_LIMIT_MESSAGES)


def lacks_tables(error: BaseException) -> bool:
    """Return whether the error says that one of the engine's tables does not exist."""
    missing = drivers.sqlstate(error) == "42P01" or "no such table" in str(error)
    return missing and "durable_" in str(error)


def needs_tables(fn: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function so that a missing engine table raises a ConfigError that says to run `migrate`."""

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
    """Close this thread's unusable connections after an error, so that the next query opens new ones."""
    # A session can respond and still be unfit: read-only after a failover, unable to find the engine's tables (42P01),
    # or not allowed to use them (42501).
    is_unfit = any(drivers.sqlstate(each) in (_READ_ONLY, "42P01", "42501") for each in _causes(error, set()))
    for each in connections.all(initialized_only=True):
        if each.in_atomic_block or each.connection is None:
            continue
        if (is_unfit and each.alias == alias()) or not each.is_usable():
            with suppress(Error):
                each.close()
