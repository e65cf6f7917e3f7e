"""What Django leaves to the driver, for psycopg 3 and psycopg2 alike. `raw` is always the driver's own connection."""

import os
import socket
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

# libpq's PQTRANS_ states.
IDLE, ACTIVE, IN_TRANSACTION, FAILED = range(4)

# libpq's PGRES_COMMAND_OK and PGRES_TUPLES_OK.
_SUCCEEDED = (1, 2)
_PATIENCE = 2


def is_psycopg3(raw: Any) -> bool:
    return hasattr(raw, "pgconn")


def state_of(raw: Any) -> int:
    """Safe to ask from any thread."""
    return int(raw.info.transaction_status)


def sqlstate(error: BaseException) -> str:
    """Of one of Django's errors. Empty if the server did not send it."""
    driver = error.__cause__
    return getattr(driver, "sqlstate", None) or getattr(driver, "pgcode", None) or ""


def watched(raw: Any) -> Any:
    """Returns `raw`, whose calls `waiting_call` now knows of."""
    # One from Django's pool may be watched already.
    if is_psycopg3(raw) and not isinstance(raw.wait, partial):
        # Weakly, so that a connection which is dropped is closed at once.
        raw.wait = partial(_wait, weakref.WeakMethod(raw.wait))
    return raw


def _wait(method: Callable[[], Any], *arguments: Any, **options: Any) -> Any:
    wait = method()
    return _noting(wait.__self__, wait, *arguments, **options)


def waiting_call(raw: Any) -> object | None:
    """What stands for the call that a thread is blocked in under psycopg 3. Safe to ask from any thread.

    A query is also active while its caller reads a COPY or a stream at leisure. psycopg2 has no such state.
    """
    return getattr(raw, "_durable_call", None)


def _noting(raw: Any, blocking: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    raw._durable_call = object()
    try:
        return blocking(*arguments, **options)
    finally:
        raw._durable_call = None


def run(raw: Any, sql: str, parameters: Sequence[Any] | None = None) -> list[Any]:
    """Housekeeping, which no wrapper or query log need see."""
    with raw.cursor() as cursor:
        cursor.execute(sql, parameters)
        return list(cursor.fetchall()) if cursor.description else []


def command(raw: Any, sql: str) -> int:
    """As `run`, for several statements with no parameters, in one round trip. Returns how many rows the last gave."""
    if not is_psycopg3(raw):
        return len(run(raw, sql))
    # Straight to libpq, at a third of a cursor's cost. So the BEGIN that the driver has put off is ours to send.
    if not raw.autocommit and state_of(raw) == IDLE:
        level = raw.isolation_level and f" ISOLATION LEVEL {raw.isolation_level.name.replace('_', ' ')}"
        sql = f"BEGIN{level or ''}; {sql}"
    with raw.lock:
        result = _noting(raw, raw.pgconn.exec_, sql.encode())
    if result.status not in _SUCCEEDED:
        raise raw.OperationalError(result.error_message.decode(errors="replace").strip())
    return int(result.ntuples)


def is_direct(raw: Any) -> bool:
    """A pooler such as pgbouncer gives a process id of its own, and may send each transaction elsewhere."""
    return bool(run(raw, "SELECT pg_backend_pid()")[0][0] == raw.info.backend_pid)


def driver_settings(raw: Any) -> list[Any]:
    """The settings that live in the driver, where no SQL resets them."""
    names = "autocommit", "isolation_level", "read_only", "readonly", "deferrable", "cursor_factory", "row_factory"
    return [getattr(raw, name, None) for name in names]


def listen(raw: Any, channel: str) -> Callable[[], bool]:
    """Returns a function that says, without waiting, whether a notification has come since it was last called."""
    heard: list[Any] = [] if is_psycopg3(raw) else raw.notifies
    if is_psycopg3(raw):
        # For those that arrive during a query.
        raw.add_notify_handler(heard.append)
    run(raw, f"LISTEN {channel}")

    def has_heard() -> bool:
        if is_psycopg3(raw):
            raw.pgconn.consume_input()
            heard.extend(iter(raw.pgconn.notifies, None))
        else:
            raw.poll()
        news = bool(heard)
        heard.clear()
        return news

    return has_heard


def disconnect(raw: Any) -> None:
    """From any thread: make the query that is waiting on this connection, and every later one, fail at once."""
    # Whatever the driver raises here says that the connection is closed already.
    with suppress(Exception), socket.socket(fileno=os.dup(raw.fileno())) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)


def end(raw: Any) -> None:
    """Close a connection that another thread may be using, and stop its query on the server."""
    with suppress(Exception):
        if state_of(raw) == ACTIVE:
            raw.cancel_safe(timeout=_PATIENCE) if is_psycopg3(raw) else raw.cancel()
    disconnect(raw)
    # Freeing the connection under a query would crash the process. psycopg2 takes its lock itself.
    if not is_psycopg3(raw):
        raw.close()
    elif raw.lock.acquire(timeout=_PATIENCE):
        try:
            raw.close()
        finally:
            raw.lock.release()
