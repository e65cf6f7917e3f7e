"""The base of every connection object in a worker. It lets `DeadConnections` see a query that goes unanswered."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend

from django_durable import conf
from django_durable.db import drivers

# The wrappers that have opened a connection, by id. Unlike a WeakSet, this can be read while other threads add to it.
_connected: "weakref.WeakValueDictionary[int, WatchedConnection]" = weakref.WeakValueDictionary()


class WatchedConnection(BaseDatabaseWrapper):
    """A Django connection object that never waits long to connect, and shows which query it is waiting for."""

    # Whether it belongs to the claimer or the writer, whose statements are never slow for long.
    is_own = False
    # The connection that Django's pool is testing for this wrapper.
    being_checked: Any = None
    # Increases with every query.
    uses = 0
    # Called before each attempt to take a connection from Django's pool.
    on_django_pool: Callable[[str, Any], None] | None = None

    @property
    def is_pooled(self) -> bool:
        return bool(self.settings_dict["OPTIONS"].get("pool"))

    def get_connection_params(self) -> dict[str, Any]:
        given: dict[str, Any] = super().get_connection_params()
        if self.vendor != "postgresql":
            return given
        return {"connect_timeout": min(max(round(conf.get().lease.total_seconds() / 3), 2), 10), **given}

    def get_new_connection(self, conn_params: Any) -> Any:
        _connected[id(self)] = self
        if self.vendor == "postgresql" and self.is_pooled and self.on_django_pool:
            self.on_django_pool(self.alias, self.pool)  # type: ignore[attr-defined]
        return drivers.watched(super().get_new_connection(conn_params))

    def ensure_connection(self) -> None:
        super().ensure_connection()
        self.uses += 1


def connected_wrappers() -> list[WatchedConnection]:
    """Return the wrappers that have connected, in any thread, to one of the databases in the settings.

    A copy whose settings were changed is left out: it may be connected to a server that the worker cannot ask.
    """
    wrappers = [reference() for reference in _connected.valuerefs()]
    return [each for each in wrappers if each and each.settings_dict == connections.settings.get(each.alias)]


@cache
def backend_class(mixin: type[WatchedConnection], engine: str) -> Any:
    """Return the class of a backend's connection objects, with `mixin` mixed in."""
    return type("DatabaseWrapper", (mixin, load_backend(engine).DatabaseWrapper), {})
