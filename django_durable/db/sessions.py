"""Keeps the changes that user code makes to a database session from affecting the engine or the next run."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import TransactionManagementError

from django_durable.db import drivers, faults, revoking
from django_durable.log import logger

# The settings that decide which tables the engine's statements reach, with which rights, and how durably.
_ENGINE_SETTINGS = ("role", "search_path", "synchronous_commit")
# The settings that SET can change under another name, such as SET TIME ZONE.
_ALIASED_SETTINGS = ("TimeZone", "default_transaction_isolation", "default_transaction_read_only")
# Matches SET, RESET and set_config(). The groups are LOCAL, the name after SET or RESET, and the name in set_config().
_SETTING_CHANGE = re.compile(
    r"(?i)(?:^|;|\*/|--.*\n)\s*(?:re)?set\s+(?!transaction\b|constraints\b)(?:(local)\s+|session\s+)?\"?([\w.]+)"
    r"|\b(?:set_config)\s*\(\s*'?([\w.]*)"
)
# How the statements begin that leave nothing in a session, unless they mention an advisory lock or a temporary table.
_STATELESS = ("select", "insert", "update", "delete", "with", "(", "begin", "savepoint", "release", "rollback")
_STATEFUL_WORDS = ("advisory", "ADVISORY", "into temp", "INTO TEMP")
_READ_SETTINGS = "SELECT name, current_setting(name, true) FROM unnest(CAST(%s AS text[])) name"
_WRITE_SETTINGS = """
    SELECT name, current_setting(name, true), set_config(name, value, %s)
    FROM unnest(CAST(%s AS text[]), CAST(%s AS text[])) wanted(name, value)
    WHERE current_setting(name, true) IS DISTINCT FROM value"""
# Like DISCARD ALL, but keeps the prepared statements that the driver still relies on. The last query lists statements
# that were prepared with SQL's PREPARE.
_RESET_SESSION = """
    CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; UNLISTEN *; DISCARD TEMP; DISCARD SEQUENCES;
    SELECT pg_advisory_unlock_all(); {}; SELECT name FROM pg_prepared_statements WHERE from_sql"""


class Session:
    """Tracks the settings that user code changes on one connection while a pass uses it.

    It is a Django execute wrapper. It saves a setting's value before user code first changes it, and runs the engine's
    statements under the saved role, search_path and synchronous_commit.
    """

    def __init__(self, wrapper: BaseDatabaseWrapper, *, restores: bool) -> None:
        self._wrapper = wrapper
        self._restores = restores
        self._original_settings: dict[str, str | None] = {}
        # True while the queries are the engine's own.
        self.for_engine = False
        # User code may have left something in the session, such as a lock or a temporary table.
        self.has_state = False

    def __call__(self, execute: Callable[..., Any], sql: Any, parameters: Any, many: bool, context: Any) -> Any:
        if not self.for_engine:
            text = self._text_of(sql)
            is_ordinary = text[:200].lstrip()[:9].lower().startswith(_STATELESS)
            self.has_state = self.has_state or not is_ordinary or any(map(text.__contains__, _STATEFUL_WORDS))
            if self._wrapper.vendor == "postgresql":
                self._save_original_settings(text, parameters)
        elif self._original_settings:
            with self._with_original_settings():
                return execute(sql, parameters, many, context)
        return execute(sql, parameters, many, context)

    def _text_of(self, sql: Any) -> str:
        if isinstance(sql, bytes):
            return sql.decode(errors="replace")
        return str(sql.as_string(self._wrapper.connection) if hasattr(sql, "as_string") else sql)

    def _save_original_settings(self, sql: str, parameters: Any) -> None:
        """Save the current values of the settings that this statement may change, unless they are already saved."""
        # Rule most statements out before using the regular expression, because they can be megabytes long.
        start = sql[:200].lstrip()[:5].lower()
        may_change_settings = start.startswith(("set", "reset", "/*", "--")) or ";" in sql or "set_config" in sql
        if not may_change_settings:
            return
        for local, name, configured in _SETTING_CHANGE.findall(sql):
            if not self._original_settings:
                # Unlike a query, SHOW leaves a transaction free to choose its isolation level.
                self._original_settings = {each: self._run(f"SHOW {each}")[0][0] for each in _ENGINE_SETTINGS}
            if self._restores_settings and not local:
                given = parameters.values() if isinstance(parameters, dict) else parameters or ()
                names = [*_ALIASED_SETTINGS, name, configured, *(each for each in given if isinstance(each, str))]
                self._original_settings = dict(self._run(_READ_SETTINGS, [names])) | self._original_settings

    @property
    def _restores_settings(self) -> bool:
        """Whether the user's SETs are undone one by one. Behind a pooler, a `reset` would hit other clients."""
        return self._restores or not drivers.is_direct(self._wrapper.connection)

    def restore(self) -> None:
        """Undo the user's SETs."""
        self._set(self._original_settings, False)
        self._original_settings = {}

    @contextmanager
    def _with_original_settings(self) -> Iterator[None]:
        """Apply the original _ENGINE_SETTINGS for the block, and then put the user's values back."""
        local = self._wrapper.in_atomic_block
        user_settings = self._set({name: self._original_settings[name] for name in _ENGINE_SETTINGS}, local)
        try:
            yield
        finally:
            with suppress(Error):
                self._set(user_settings, local)

    def _set(self, values: dict[str, str | None], local: bool) -> dict[str, str | None]:
        """Apply the settings, for this transaction only if `local`, and return the values that were replaced."""
        rows = self._run(_WRITE_SETTINGS, [local, list(values), list(values.values())]) if values else []
        return {name: replaced for name, replaced, _ in rows}

    def _run(self, sql: str, parameters: list[Any] | None = None) -> list[Any]:
        with self._wrapper.wrap_database_errors:
            return drivers.run(self._wrapper.connection, sql, parameters)

    def begin(self) -> None:
        """Start tracking the connection."""
        wrapper = self._wrapper
        connect = wrapper.connect

        def connect_afresh() -> None:
            connect()
            # Whatever the project sets in connection_created counts as the session's original state.
            self._original_settings = {}
            self.has_state = False

        # Django's TestCase overrides `connect` on the databases that a test may not use. `end()` puts that back.
        self._previous_connect = vars(wrapper).get("connect")
        vars(wrapper).update(durable_session=self, connect=connect_afresh)
        faults.classify_errors(wrapper)
        wrapper.execute_wrappers.insert(0, self)

    def end(self) -> None:
        """Stop tracking the connection. If `restores` is set, undo the user's SETs, or close it if that fails."""
        wrapper = self._wrapper
        if revoking.is_revoked(wrapper):
            return
        del vars(wrapper)["durable_session"], vars(wrapper)["connect"]
        if self._previous_connect:
            vars(wrapper)["connect"] = self._previous_connect
        if self in wrapper.execute_wrappers:
            wrapper.execute_wrappers.remove(self)
        if self._restores and wrapper.connection is not None:
            try:
                self.restore()
            except Error:
                wrapper.close()

    @property
    def durability(self) -> str | None:
        """The original value of synchronous_commit if user code may have changed it, and otherwise None."""
        return self._original_settings.get("synchronous_commit")


def of(wrapper: BaseDatabaseWrapper) -> Session | None:
    """Return the `Session` that is tracking this connection, or None."""
    return vars(wrapper).get("durable_session")


def is_plain(wrapper: BaseDatabaseWrapper) -> bool:
    """Return whether another session would serve as well as this one.

    It would not if user code has changed settings or left something in it, or under a third-party backend: multi-tenant
    backends keep track of what they have set.
    """
    session = of(wrapper)
    is_changed = session is not None and (session.has_state or session.durability is not None)
    return wrapper.settings_dict["ENGINE"].startswith("django.") and not is_changed


@contextmanager
def watched(wrappers: Iterable[BaseDatabaseWrapper], *, restores: bool) -> Iterator[None]:
    """Track the settings that user code changes on these connections during the block.

    `restores` undoes the changes afterwards. Use it for connections that the engine does not own and cannot `reset`.
    """
    new_sessions = [Session(each, restores=restores) for each in wrappers if not of(each)]
    for session in new_sessions:
        session.begin()
    try:
        yield
    finally:
        for session in new_sessions:
            session.end()


@contextmanager
def for_engine(wrapper: BaseDatabaseWrapper) -> Iterator[None]:
    """Run the block's statements under the role, search_path and synchronous_commit that the session began with."""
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
    """Reset a PostgreSQL session to its state when it was opened. Return False if it must be closed instead."""
    if not drivers.is_direct(wrapper.connection):
        # The session is the pooler's, and has settings that the site relies on.
        session = of(wrapper)
        if session:
            session.restore()
        return True
    # Set the time zone here too. Django would otherwise do it next, with a round trip of its own.
    zone = wrapper.timezone_name and "SET TIME ZONE '{}'".format(wrapper.timezone_name.replace("'", "''"))
    return not drivers.command(wrapper.connection, _RESET_SESSION.format(zone or ""))


def call_with_transaction_cleanup(
    wrappers: Sequence[BaseDatabaseWrapper], step: Callable[[], None], *, strict: bool
) -> None:
    """Call a step. If it leaves a transaction open, roll that back. Then raise if `strict`, and otherwise log it.

    A transaction that is already open, such as a test's, gets a savepoint so that the step cannot leave it broken.
    """
    savepoints = {each: (each.savepoint(), len(each.atomic_blocks)) for each in wrappers if each.in_atomic_block}
    try:
        step()
    except Exception as error:
        for wrapper in wrappers:
            faults.classify_driver_error(error, wrapper)
        raise
    finally:
        rolled_back = [each for each in wrappers if _clean_up(each, savepoints.get(each))]
    for wrapper in rolled_back:
        if strict:
            raise left_open(wrapper)
        logger.warning("%s", left_open(wrapper))


def _clean_up(wrapper: BaseDatabaseWrapper, outer: tuple[Any, int] | None) -> bool:
    """End what a step has left open on the connection, and return whether there was anything.

    `outer` has the savepoint and the depth of atomic blocks from before the step, if a transaction was open then.
    """
    if outer:
        savepoint, depth = outer
        was_open = _drop_blocks(wrapper, depth)
        if was_open or wrapper.needs_rollback or _transaction_state(wrapper) == drivers.FAILED:
            wrapper.needs_rollback = False
            wrapper.savepoint_rollback(savepoint)
        wrapper.savepoint_commit(savepoint)
        return was_open
    if wrapper.connection is None or revoking.is_revoked(wrapper):
        return False
    was_open = wrapper.in_atomic_block or _transaction_state(wrapper) in (drivers.IN_TRANSACTION, drivers.FAILED)
    if was_open or not wrapper.autocommit:
        _abandon_transaction(wrapper)
    return was_open


def _drop_blocks(wrapper: BaseDatabaseWrapper, depth: int) -> bool:
    """Forget the nested atomic blocks beyond this depth, and return whether there were any."""
    extra = len(wrapper.atomic_blocks) - depth
    if extra > 0:
        del wrapper.atomic_blocks[-extra:], wrapper.savepoint_ids[-extra:]
    return extra > 0


@contextmanager
def leaving_no_block_open(wrapper: BaseDatabaseWrapper) -> Iterator[None]:
    """Raise if the block enters an atomic() within the present transaction, and does not leave it."""
    depth = len(wrapper.atomic_blocks)
    try:
        yield
    finally:
        was_open = _drop_blocks(wrapper, depth)
    if was_open:
        raise left_open(wrapper)


def left_open(wrapper: BaseDatabaseWrapper) -> TransactionManagementError:
    """Return the error for a step that has left a transaction open."""
    return TransactionManagementError(
        f"The step left a transaction open on {wrapper.alias!r}, and it was rolled back. Use `with atomic():`."
    )


def _transaction_state(wrapper: BaseDatabaseWrapper) -> int:
    if wrapper.vendor == "postgresql":
        return drivers.state_of(wrapper.connection)
    return drivers.IN_TRANSACTION if wrapper.vendor == "sqlite" and wrapper.connection.in_transaction else drivers.IDLE


def _abandon_transaction(wrapper: BaseDatabaseWrapper) -> None:
    """Roll back the transaction that a step left open and restore autocommit. Close the connection if that fails."""
    wrapper.in_atomic_block = False
    wrapper.needs_rollback = False
    wrapper.savepoint_ids.clear()
    wrapper.atomic_blocks.clear()
    try:
        wrapper.rollback()
        wrapper.set_autocommit(True)
        # psycopg2 rolls back only a transaction that it began itself.
        if _transaction_state(wrapper) != drivers.IDLE:
            with wrapper.wrap_database_errors:
                drivers.run(wrapper.connection, "ROLLBACK")
    except Error:
        wrapper.close()


def connection_wait_seconds(wrapper: BaseDatabaseWrapper) -> float:
    """Return the seconds spent waiting for the server to have a free connection, which a step's timeout excludes."""
    return float(vars(wrapper).get("durable_waited", 0))


def note_wait(wrapper: BaseDatabaseWrapper, total: float) -> None:
    """Record the total that `connection_wait_seconds` returns."""
    vars(wrapper)["durable_waited"] = total
