"""Keeps what users' code does to a database session away from the engine, and from the next run."""

import re
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from django.db import Error, InterfaceError
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable.db import drivers, faults
from django_durable.log import logger

# Those that decide which tables the engine's statements reach, with which rights, and how durably.
_VITAL = ("role", "search_path", "synchronous_commit")
# Those that SET can change under another name, such as SET TIME ZONE.
_ALIASED = ("TimeZone", "default_transaction_isolation", "default_transaction_read_only")
_CHANGE = re.compile(
    r"(?i)(?:^|;|\*/|--.*\n)\s*(?:re)?set\s+(?!transaction\b|constraints\b)(?:(local)\s+|session\s+)?\"?([\w.]+)"
    r"|\b(?:set_config)\s*\(\s*'?([\w.]*)"
)
_READ = "SELECT name, current_setting(name, true) FROM unnest(CAST(%s AS text[])) name"
_WRITE = """
    SELECT name, current_setting(name, true), set_config(name, value, %s)
    FROM unnest(CAST(%s AS text[]), CAST(%s AS text[])) wanted(name, value)
    WHERE current_setting(name, true) IS DISTINCT FROM value"""
# DISCARD ALL, less the part that would take the driver's prepared statements from under it.
_RESET = """
    CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; UNLISTEN *; DISCARD TEMP; DISCARD SEQUENCES;
    SELECT pg_advisory_unlock_all(); {}; SELECT name FROM pg_prepared_statements WHERE from_sql"""


class Session:
    """One connection, while a pass has it. As an execute wrapper, it notes a setting's value before its first SET."""

    def __init__(self, wrapper: BaseDatabaseWrapper, *, restores: bool) -> None:
        self._wrapper = wrapper
        self._restores = restores
        self._before: dict[str, str | None] = {}
        # True while the queries are the engine's own.
        self.for_engine = False

    def __call__(self, execute: Callable[..., Any], sql: Any, parameters: Any, many: bool, context: Any) -> Any:
        if not self.for_engine:
            self._note(self._text_of(sql), parameters)
        elif self._before:
            with self._as_it_began():
                return execute(sql, parameters, many, context)
        return execute(sql, parameters, many, context)

    def _text_of(self, sql: Any) -> str:
        if isinstance(sql, bytes):
            return sql.decode(errors="replace")
        return str(sql.as_string(self._wrapper.connection) if hasattr(sql, "as_string") else sql)

    def _note(self, sql: str, parameters: Any) -> None:
        # The search for a word is for speed: statements can be megabytes long.
        if not (
            sql[:200].lstrip()[:5].lower().startswith(("set", "reset", "/*", "--")) or ";" in sql or "set_config" in sql
        ):
            return
        for local, name, configured in _CHANGE.findall(sql):
            if not self._before:
                # Unlike a query, SHOW leaves a transaction free to choose its isolation level.
                self._before = {each: self._run(f"SHOW {each}")[0][0] for each in _VITAL}
            if self._restores and not local:
                given = parameters.values() if isinstance(parameters, dict) else parameters or ()
                names = [*_ALIASED, name, configured, *(each for each in given if isinstance(each, str))]
                self._before = dict(self._run(_READ, [names])) | self._before

    @contextmanager
    def _as_it_began(self) -> Iterator[None]:
        local = self._wrapper.in_atomic_block
        theirs = self._set({name: self._before[name] for name in _VITAL}, local)
        try:
            yield
        finally:
            with suppress(Error):
                self._set(theirs, local)

    def _set(self, values: dict[str, str | None], local: bool) -> dict[str, str | None]:
        """Returns the values that were replaced."""
        rows = self._run(_WRITE, [local, list(values), list(values.values())]) if values else []
        return {name: replaced for name, replaced, _ in rows}

    def _run(self, sql: str, parameters: list[Any] | None = None) -> list[Any]:
        with self._wrapper.wrap_database_errors:
            return drivers.run(self._wrapper.connection, sql, parameters)

    def begin(self) -> None:
        wrapper, connect = self._wrapper, self._wrapper.connect

        def connect_afresh() -> None:
            connect()
            # What the project sets in connection_created is part of how the session began.
            self._before = {}

        # Django's TestCase puts one there, on the databases that a test may not use.
        self._replaced = vars(wrapper).get("connect")
        vars(wrapper).update(durable_session=self, connect=connect_afresh)
        faults.classify_errors(wrapper)
        if wrapper.vendor == "postgresql":
            wrapper.execute_wrappers.insert(0, self)

    def end(self) -> None:
        wrapper = self._wrapper
        if is_revoked(wrapper):
            return
        del vars(wrapper)["durable_session"], vars(wrapper)["connect"]
        if self._replaced:
            vars(wrapper)["connect"] = self._replaced
        if self in wrapper.execute_wrappers:
            wrapper.execute_wrappers.remove(self)
        if self._restores and wrapper.connection is not None:
            try:
                self._set(self._before, False)
            except Error:
                wrapper.close()

    @property
    def durability(self) -> str | None:
        """The value of synchronous_commit, if users' code may have changed it."""
        return self._before.get("synchronous_commit")


def of(wrapper: BaseDatabaseWrapper) -> Session | None:
    return vars(wrapper).get("durable_session")


def is_plain(wrapper: BaseDatabaseWrapper) -> bool:
    """Whether another session would serve as well. Backends for tenants keep track of what they have set."""
    session = of(wrapper)
    return wrapper.settings_dict["ENGINE"].startswith("django.") and not (session and session.durability)


@contextmanager
def watched(wrappers: Iterable[BaseDatabaseWrapper], *, restores: bool) -> Iterator[None]:
    """Around users' code. `restores` undoes its SETs afterwards, on connections that are not ours to `reset`."""
    begun = [Session(each, restores=restores) for each in wrappers if not of(each)]
    for session in begun:
        session.begin()
    try:
        yield
    finally:
        for session in begun:
            session.end()


@contextmanager
def for_engine(wrapper: BaseDatabaseWrapper) -> Iterator[None]:
    """The block's statements run under the settings that the session began with."""
    session = of(wrapper)
    if session is None or session.for_engine:
        yield
        return
    session.for_engine = True
    try:
        yield
    finally:
        session.for_engine = False


def reset(wrapper: BaseDatabaseWrapper) -> bool:
    """Make a PostgreSQL session as it was when it was opened. False if it has to be closed instead."""
    # Django would do this next, with a round trip of its own.
    zone = wrapper.timezone_name and "SET TIME ZONE '{}'".format(wrapper.timezone_name.replace("'", "''"))
    return not drivers.command(wrapper.connection, _RESET.format(zone or ""))


def contained(wrappers: Sequence[BaseDatabaseWrapper], step: Callable[[], None]) -> None:
    """Call a step, and keep it from leaving a transaction open, or from breaking the test's."""
    savepoints = {each: each.savepoint() for each in wrappers if each.in_atomic_block}
    try:
        step()
    except Exception as error:
        for each in wrappers:
            faults.classify_driver_error(error, each)
        raise
    finally:
        for each in wrappers:
            if savepoint := savepoints.get(each):
                if each.needs_rollback or _state(each) == drivers.FAILED:
                    each.needs_rollback = False
                    each.savepoint_rollback(savepoint)
                each.savepoint_commit(savepoint)
            elif each.connection is None or is_revoked(each):
                continue
            elif not each.autocommit or _state(each) in (drivers.IN_TRANSACTION, drivers.FAILED):
                _abandon_transaction(each)


def _state(each: BaseDatabaseWrapper) -> int:
    if each.vendor == "postgresql":
        return drivers.state_of(each.connection)
    return drivers.IN_TRANSACTION if each.vendor == "sqlite" and each.connection.in_transaction else drivers.IDLE


def _abandon_transaction(each: BaseDatabaseWrapper) -> None:
    logger.warning("A step left a transaction open on %r. It was rolled back; use `with atomic():`.", each.alias)
    each.in_atomic_block = each.needs_rollback = False
    each.savepoint_ids.clear()
    each.atomic_blocks.clear()
    try:
        each.rollback()
        each.set_autocommit(True)
        # psycopg2 rolls back only a transaction that it began itself.
        if _state(each) != drivers.IDLE:
            with each.wrap_database_errors:
                drivers.run(each.connection, "ROLLBACK")
    except Error:
        each.close()


def revoke(wrapper: BaseDatabaseWrapper) -> None:
    """Take a connection from a thread that cannot be stopped. Its transaction rolls back, and it gets no other."""
    vars(wrapper)["connect"] = _refuse
    wrapper.execute_wrappers.insert(0, _refuse)
    raw = wrapper.connection
    if raw is not None and wrapper.vendor == "postgresql":
        drivers.end(raw)
        # It goes back to Django's pool, if it came from one.
        with suppress(Error):
            wrapper.close()
    elif raw is not None and wrapper.vendor == "sqlite":
        # Closing it under a query could crash the process, so it is only made harmless. A statement that was about
        # to begin must not find itself outside the transaction, where it would commit.
        impatience = threading.Timer(0.5, raw.interrupt)
        impatience.start()
        for statement in ("PRAGMA query_only = ON", "ROLLBACK"):
            with suppress(sqlite3.Error):
                raw.execute(statement)
        impatience.cancel()


def time_waited(wrapper: BaseDatabaseWrapper) -> float:
    """For how many seconds it has been kept waiting for the server to have room. That is no step's own time."""
    return float(vars(wrapper).get("durable_waited", 0))


def note_wait(wrapper: BaseDatabaseWrapper, total: float) -> None:
    vars(wrapper)["durable_waited"] = total


def is_revoked(wrapper: BaseDatabaseWrapper) -> bool:
    return vars(wrapper).get("connect") is _refuse


def _refuse(*arguments: Any) -> Any:
    raise InterfaceError("This attempt ran past its step's timeout, so it may no longer use the database.")
