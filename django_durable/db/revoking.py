"""Takes a connection away from a step that has run past its timeout."""

import sqlite3
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from django.db import Error, InterfaceError
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable.db import drivers


def revoke(wrapper: BaseDatabaseWrapper) -> None:
    """Take a connection from a thread that cannot be stopped. Its transaction rolls back, and it cannot reconnect."""
    vars(wrapper)["connect"] = _refuse
    wrapper.execute_wrappers.insert(0, _refuse)
    raw = wrapper.connection
    if raw is not None and wrapper.vendor == "postgresql":
        drivers.end(raw)
        # Closing the wrapper returns the connection to Django's pool, if it came from one.
        with suppress(Error):
            wrapper.close()
    elif raw is not None and wrapper.vendor == "sqlite":
        # Closing the connection during a query could crash the process, so only roll it back. Make it read-only first:
        # a statement that is about to start would otherwise run outside the transaction and commit.
        interrupt_timer = threading.Timer(0.5, raw.interrupt)
        with closing_lock(wrapper):
            interrupt_timer.start()
            for statement in ("PRAGMA query_only = ON", "ROLLBACK"):
                with suppress(sqlite3.Error):
                    raw.execute(statement)
            interrupt_timer.cancel()


def is_revoked(wrapper: BaseDatabaseWrapper) -> bool:
    """Return whether `revoke` has been called on the connection."""
    return vars(wrapper).get("connect") is _refuse


def closing_lock(wrapper: BaseDatabaseWrapper) -> AbstractContextManager[object]:
    """Return the lock to hold while closing a connection that another thread may `revoke`.

    Python's sqlite3 crashes the process if one thread closes a connection while another starts a statement on it.
    """
    if wrapper.vendor != "sqlite":
        return nullcontext()
    lock: AbstractContextManager[object] = vars(wrapper).setdefault("durable_closing_lock", threading.RLock())
    return lock


def _refuse(*arguments: Any) -> Any:
    """Stand in for `connect` and for every query on a revoked connection."""
    raise InterfaceError("This attempt ran past its step's timeout, so it may no longer use the database.")
