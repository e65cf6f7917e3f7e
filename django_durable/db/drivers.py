"""Low-level operations that Django leaves to the driver, for both psycopg 3 and psycopg2.

`raw` is always the driver's own connection.
"""

import os
import selectors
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
_CLOSE_TIMEOUT_SECONDS = 2

_is_direct: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def is_psycopg3(raw: Any) -> bool:
    return hasattr(raw, "pgconn")


def state_of(raw: Any) -> int:
    """Return the connection's transaction state, such as IDLE. Safe to call from any thread."""
    return int(raw.info.transaction_status)


def sqlstate(error: BaseException) -> str:
    """Return the SQLSTATE behind one of Django's errors, or "" if the error did not come from the server."""
    driver = error.__cause__
    return getattr(driver, "sqlstate", None) or getattr(driver, "pgcode", None) or ""


def watched(raw: Any) -> Any:
    """Track the connection's blocking calls for `waiting_call`, and return the connection."""
    # A connection from Django's pool may be tracked already.
    if is_psycopg3(raw) and not isinstance(raw.wait, partial):
        # A weak reference avoids a cycle, so that a connection which is dropped is closed at once.
        raw.wait = partial(_tracked_wait, weakref.WeakMethod(raw.wait))
    return raw


def _tracked_wait(method: Callable[[], Any], *arguments: Any, **options: Any) -> Any:
    wait = method()
    return _tracked_call(wait.__self__, wait, *arguments, **options)


def waiting_call(raw: Any) -> object | None:
    """Return an object that identifies the psycopg 3 call in which a thread is blocked, or None.

    Safe to call from any thread. The ACTIVE state does not tell this, because a query is also active while its caller
    slowly reads a COPY or a stream. Under psycopg2 that cannot happen.
    """
    return getattr(raw, "_durable_call", None)


def _tracked_call(raw: Any, blocking: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call `blocking`, and let `waiting_call` report the call until it returns."""
    raw._durable_call = object()
    try:
        return blocking(*arguments, **options)
    finally:
        raw._durable_call = None


def run(raw: Any, sql: str, parameters: Sequence[Any] | None = None) -> list[Any]:
    """Run a housekeeping statement and return its rows, bypassing Django's execute wrappers and query log."""
    with raw.cursor() as cursor:
        cursor.execute(sql, parameters)
        return list(cursor.fetchall()) if cursor.description else []


def command(raw: Any, sql: str) -> int:
    """Like `run`, but for several statements without parameters, in one round trip. Return the last one's row count."""
    if not is_psycopg3(raw):
        return len(run(raw, sql))
    # Call libpq directly, at a third of a cursor's cost. That skips the driver's deferred BEGIN, so send it here.
    if not raw.autocommit and state_of(raw) == IDLE:
        level = raw.isolation_level and f" ISOLATION LEVEL {raw.isolation_level.name.replace('_', ' ')}"
        sql = f"BEGIN{level or ''}; {sql}"
    with raw.lock:
        result = _tracked_call(raw, raw.pgconn.exec_, sql.encode())
    if result.status not in _SUCCEEDED:
        raise raw.OperationalError(result.error_message.decode(errors="replace").strip())
    return int(result.ntuples)


def is_direct(raw: Any) -> bool:
    """Return whether the connection goes straight to the server, and not through a pooler such as pgbouncer.

    A pooler reports a process id of its own, and may send each transaction to a different session.
    """
    if raw not in _is_direct:
        _is_direct[raw] = run(raw, "SELECT pg_backend_pid()")[0][0] == raw.info.backend_pid
    return _is_direct[raw]


def has_unread_input(raw: Any) -> bool:
    """Return whether the server has sent something to an idle connection, as it does when it ends the session."""
    with selectors.DefaultSelector() as selector:
        selector.register(raw.fileno(), selectors.EVENT_READ)
        return bool(selector.select(0))


def driver_settings(raw: Any) -> list[Any]:
    """Return the values of the settings that live in the driver, where no SQL can reset them."""
    names = "autocommit", "isolation_level", "read_only", "readonly", "deferrable", "cursor_factory", "row_factory"
    return [getattr(raw, name, None) for name in names]


def listen(raw: Any, channel: str) -> Callable[[], bool]:
    """LISTEN on the channel, and return a function that checks for notifications without waiting.

    The function returns whether any notification has arrived since it was last called.
    """
    notifications: list[Any] = [] if is_psycopg3(raw) else raw.notifies
    if is_psycopg3(raw):
        # The handler collects the notifications that arrive during a query.
        raw.add_notify_handler(notifications.append)
    # Behind a pooler, the notifications would go to whichever client has the session next.
    if is_direct(raw):
        run(raw, f"LISTEN {channel}")

    def has_heard() -> bool:
        if is_psycopg3(raw):
            raw.pgconn.consume_input()
            notifications.extend(iter(raw.pgconn.notifies, None))
            # psycopg 3.2.4 to 3.2.9 keep each notification as well as giving it to the handler.
            (getattr(raw, "_notifies_backlog", None) or []).clear()
        else:
            raw.poll()
        has_notifications = bool(notifications)
        notifications.clear()
        return has_notifications

    return has_heard


def disconnect(raw: Any) -> None:
    """Shut down the socket, so that the current query and every later one fail at once. Safe from any thread."""
    # Any error here means that the connection is already closed.
    with suppress(Exception), socket.socket(fileno=os.dup(raw.fileno())) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)


def end(raw: Any) -> None:
    """Close a connection that another thread may be using, and stop its query on the server."""
    with suppress(Exception):
        if state_of(raw) == ACTIVE:
            if is_psycopg3(raw):
                raw.cancel_safe(timeout=_CLOSE_TIMEOUT_SECONDS)
            else:
                raw.cancel()
    disconnect(raw)
    # Freeing the connection during a query would crash the process, so take its lock. psycopg2 does that itself.
    if not is_psycopg3(raw):
        raw.close()
    elif raw.lock.acquire(timeout=_CLOSE_TIMEOUT_SECONDS):
        try:
            raw.close()
        finally:
            raw.lock.release()
