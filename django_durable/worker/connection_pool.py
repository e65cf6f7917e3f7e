"""The worker's connections for passes. Each pass gets them as if they were new, and gives them back clean."""

import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from django.db import Error, connections
from django.db.backends.signals import connection_created
from django.utils.functional import cached_property

from django_durable import conf, waiting
from django_durable.db import drivers, faults, revoking, sessions
from django_durable.db.connections import SQLITE_LOCK_WAIT_SECONDS
from django_durable.errors import first_line
from django_durable.log import logger
from django_durable.worker.watched_connections import WatchedConnection, backend_class

# After this long unused, a connection may have been dropped, and is tested before a step relies on it.
_STALE_SECONDS = 1.0
# For this long after the server has refused a connection, the worker does not ask for as many again.
_RATION_SECONDS = 60.0
# What Django's pool raises when all its connections are in use.
_POOL_IS_BUSY = ("PoolTimeout", "TooManyRequests")
# A connection that has been unused for this long is checked for a last message from the server.
_BRIEFLY_IDLE_SECONDS = 0.05


class _IdleConnection(NamedTuple):
    raw: Any
    driver_settings: list[Any]
    since: float


class Owner(Protocol):
    """What a pass's connection objects belong to."""

    def take_slot(self, wrapper: "PooledConnection") -> None:
        """Block until the wrapper may connect."""


class ConnectionPool:
    """Keeps idle connections for passes to reuse, and limits the worker when the server runs out of connections."""

    def __init__(self) -> None:
        # The wrappers that hold a connection now, for `DeadConnections` to watch.
        self.lent: set[PooledConnection] = set()
        # Connections that were opened before the latest outage are not used again.
        self.epoch = 0
        self._spare_wrappers: list[list[PooledConnection]] = []
        self._idle: dict[str, list[_IdleConnection]] = {alias: [] for alias in connections}
        self._pools: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._ration = 0
        self._rationed_until = 0.0

    def wrapper(self, alias: str, *, own: bool = False) -> "PooledConnection":
        """Return a new Django connection object, which draws on this pool, or on Django's, when it is first used.

        With `own`, the object is for one of the worker's own threads, and uses neither pool.
        """
        settings = connections.settings[alias]
        if own:
            settings = {**settings, "OPTIONS": dict(settings["OPTIONS"])}
            settings["OPTIONS"].pop("pool", None)
        made: PooledConnection = backend_class(PooledConnection, settings["ENGINE"])(settings, alias)
        made.worker_pool = self
        made.on_django_pool = self.watch_django_pool
        made.is_own = own
        made.owner = None
        if not own:
            sessions.Session(made, restores=False).begin()
            made.inc_thread_sharing()
        made.as_made = dict(vars(made)), list(made.execute_wrappers)
        return made

    @contextmanager
    def watching_other_threads(self) -> Iterator[None]:
        """Within the block, watch the connections of any thread that a step or a feature starts."""

        def create_connection(alias: str) -> WatchedConnection:
            settings = connections.settings[alias]
            made: WatchedConnection = backend_class(WatchedConnection, settings["ENGINE"])(settings, alias)
            made.on_django_pool = self.watch_django_pool
            return made

        # Django calls this method when a thread first uses a database. It has no setting or signal for that.
        vars(connections)["create_connection"] = create_connection
        try:
            yield
        finally:
            vars(connections).pop("create_connection", None)

    def unused_wrappers(self, owner: Owner) -> list["PooledConnection"]:
        """Return a connection object for each database, which nothing has used."""
        try:
            wrappers = self._spare_wrappers.pop()
        except IndexError:
            wrappers = []
        if len(wrappers) != len(connections.settings):
            wrappers = [self.wrapper(alias) for alias in connections.settings]
        for each in wrappers:
            each.owner = owner
        return wrappers

    def reuse_wrappers(self, wrappers: list["PooledConnection"]) -> None:
        """Keep the connection objects for another pass, unless they have been used or changed."""
        if all(each.is_as_new for each in wrappers):
            for each in wrappers:
                each.owner = None
            self._spare_wrappers.append(wrappers)

    def ration(self, wanted: int) -> int:
        """Return how many passes to run at once: `wanted`, or fewer if the server has lately refused a connection."""
        return min(wanted, self._ration) if time.monotonic() < self._rationed_until else wanted

    def take(self, alias: str) -> _IdleConnection | None:
        # A forked child must not use its parent's connections.
        with suppress(IndexError, KeyError):
            return self._idle[alias].pop() if os.getpid() == self._pid else None
        return None

    def put(self, alias: str, raw: Any, driver_settings: list[Any]) -> bool:
        """Keep a connection for reuse. Return False if that would exceed the ration."""
        idle = self._idle.setdefault(alias, [])
        held = len(idle) + self._held(alias) + 1
        if self.ration(held) < held:
            return False
        idle.append(_IdleConnection(raw, driver_settings, time.monotonic()))
        return True

    def drain(self) -> None:
        """Close the idle connections, and mark those in use as outdated."""
        self.epoch += 1
        for alias in list(self._idle):
            while idle := self.take(alias):
                idle.raw.close()

    def watch_django_pool(self, alias: str, pool: Any) -> None:
        """Wrap the connection check of Django's pool, so that `DeadConnections` can watch it.

        The pool tests a connection before any wrapper has it. Unwatched, that test could hang for ever.
        """
        self._pools[alias] = pool
        # Django makes the pool, whose check has no public setter.
        check = pool._check
        if check and getattr(check, "func", None) is not _check_under_watch:
            pool._check = partial(_check_under_watch, alias, check)

    def drain_django_pool(self, alias: str) -> None:
        """Drain Django's pool.

        Before psycopg-pool 3.3 that is not possible, so dead connections are found one by one.
        """
        drain = getattr(self._pools.get(alias), "drain", None)
        if drain:
            drain()

    def note_refusal(self, alias: str, error: BaseException) -> None:
        """Start rationing connections, because the server has refused one."""
        with self._lock:
            if time.monotonic() < self._rationed_until:
                return
            # Use fewer connections than the worker holds now, to leave some for the site.
            self._ration = max(self._held(alias) * 3 // 4, 1)
            self._rationed_until = time.monotonic() + _RATION_SECONDS
        logger.warning(
            "The database %r has no more connections to give, so this worker runs %d passes at a time for now. "
            "Lower --concurrency, or raise the limit: %s",
            alias,
            self._ration,
            first_line(str(error)),
        )

    def is_in_use(self, alias: str) -> bool:
        """Return whether any pass has a connection to this database, which it will give back."""
        return self._held(alias) > 0

    def _held(self, alias: str) -> int:
        return sum(each.alias == alias and each.connection is not None and not each.is_own for each in list(self.lent))


class PooledConnection(WatchedConnection):
    """A Django connection object that borrows from the worker's pool. It is mixed into the backend's own class."""

    # These are slots, so that they are not among the attributes which `is_as_new` compares.
    __slots__ = ("as_made", "owner")
    as_made: tuple[dict[str, Any], list[Any]]
    owner: Owner | None
    # None on the copies that Django makes.
    worker_pool: ConnectionPool | None = None
    _touched = False
    _epoch = 0
    _driver_settings: list[Any] = []

    @property
    def is_as_new(self) -> bool:
        """Whether the wrapper is unchanged since it was made. Multi-tenant libraries keep state in its attributes."""
        return (vars(self), self.execute_wrappers) == self.as_made

    @property
    def is_replaceable(self) -> bool:
        """Whether its user would not notice if the connection were exchanged for another."""
        if self.connection is None:
            return True
        return self.autocommit and not (self.in_atomic_block or self._cursors) and sessions.is_plain(self)

    @cached_property
    def _cursors(self) -> "weakref.WeakSet[Any]":
        """The cursors that something still refers to, such as an unfinished `iterator()`."""
        return weakref.WeakSet()

    def _prepare_cursor(self, cursor: Any) -> Any:
        prepared = super()._prepare_cursor(cursor)  # type: ignore[misc]
        self._cursors.add(prepared)
        return prepared

    def note_inherited(self) -> None:
        """Mark a connection that stays open for the pass's next step, so that it is checked before its next use."""
        if self.connection is not None:
            vars(self).setdefault("inherited_at", time.monotonic())

    @property
    def is_outdated(self) -> bool:
        return self.connection is not None and self.worker_pool is not None and self._epoch != self.worker_pool.epoch

    def get_connection_params(self) -> dict[str, Any]:
        given = super().get_connection_params()
        # A step that gave up on a busy database would have to run again.
        is_for_steps = self.vendor == "sqlite" and not self.is_own
        return {"timeout": SQLITE_LOCK_WAIT_SECONDS, **given} if is_for_steps else given

    def get_new_connection(self, conn_params: Any) -> Any:
        pool = self.worker_pool
        if pool is None:
            return super().get_new_connection(conn_params)
        pool.lent.add(self)
        self._epoch = pool.epoch
        if self.is_own:
            return super().get_new_connection(conn_params)
        if self.owner:
            self.owner.take_slot(self)
        self._epoch = pool.epoch
        since = time.monotonic()
        waited = sessions.connection_wait_seconds(self)
        give_up = time.monotonic() + conf.get().lease.total_seconds()
        pause = 0.02
        while (raw := self._reuse(pool)) is None:
            if self.is_pooled:
                sessions.note_wait(self, waited + time.monotonic() - since + self.pool.timeout + 2)  # type: ignore[attr-defined]
            try:
                raw = super().get_new_connection(conn_params)
                self._driver_settings = []
                break
            except self.Database.OperationalError as error:  # type: ignore[attr-defined]
                # Wait for another pass's connection instead of failing: the step may already have had effects, and
                # would run a second time.
                if self.is_pooled and type(error).__name__ in _POOL_IS_BUSY and pool.is_in_use(self.alias):
                    time.sleep(pause)
                    continue
                if not faults.is_too_many_connections(error) or time.monotonic() > give_up:
                    raise
                pool.note_refusal(self.alias, error)
            # Record the wait in advance, with time to connect, since the step's timeout is being watched meanwhile.
            sessions.note_wait(self, waited + time.monotonic() - since + 2)
            pause = min(pause * 2, 1)
            time.sleep(random.uniform(0, pause))
        if sessions.connection_wait_seconds(self) > waited:
            sessions.note_wait(self, waited + time.monotonic() - since)
        return raw

    def _reuse(self, pool: ConnectionPool) -> Any:
        """Return a usable idle connection from the pool, or None."""
        while idle := pool.take(self.alias):
            self.connection = idle.raw
            self._driver_settings = idle.driver_settings
            is_fresh = time.monotonic() - idle.since < _STALE_SECONDS and not self._may_have_ended(idle.since)
            if is_fresh or self.is_usable():
                return idle.raw
            self.connection = None
            idle.raw.close()
        return None

    def init_connection_state(self) -> None:
        super().init_connection_state()
        self._driver_settings = self._driver_settings or drivers.driver_settings(self.connection)
        # The project's receivers, those besides the one in `faults.py`, are called for each pass. They expect a new
        # session.
        self._touched |= len(connection_created.receivers) > 1

    def _may_have_ended(self, idle_since: float) -> bool:
        """Return whether the server may have ended the session while it was idle."""
        if self.vendor != "postgresql" or time.monotonic() - idle_since < _BRIEFLY_IDLE_SECONDS:
            return False
        return bool(self.connection.closed or drivers.has_unread_input(self.connection))

    def _replace_if_ended(self, idle_since: float) -> None:
        """Drop a connection that an earlier step left, if the server has ended it and nothing is lost with it."""
        if self.is_replaceable and self._may_have_ended(idle_since) and not self.is_usable():
            with suppress(Error):
                self.close()

    def ensure_connection(self) -> None:
        waiting.require_own_thread()
        inherited_at = vars(self).pop("inherited_at", None)
        if inherited_at is not None and self.connection is not None:
            self._replace_if_ended(inherited_at)
        super().ensure_connection()
        session = sessions.of(self)
        self._touched |= session is not None and not session.for_engine

    def give_back(self) -> None:
        """Return the connection to the pool, or close it. The wrapper takes another if it is used again."""
        pool = self.worker_pool
        assert pool
        if self.connection is not None and not revoking.is_revoked(self):
            if not (self.is_pooled or self.is_outdated or self.errors_occurred) and self._clean():
                raw = self.connection
                self.connection = None
                if not pool.put(self.alias, raw, self._driver_settings):
                    raw.close()
                # A multi-tenant backend now forgets what it has set in the session.
                self.close()
            else:
                self.in_atomic_block = self.closed_in_transaction = False
                with suppress(Error):
                    self.close()
        pool.lent.discard(self)

    def _close(self) -> None:
        # Django's pool hands a session on as it is, and throws away one that is closed.
        if self.is_pooled and self.connection is not None and not self._clean():
            self.connection.close()
        with revoking.closing_lock(self):
            super()._close()  # type: ignore[misc]

    def _clean(self) -> bool:
        """Reset the session if users' code has touched it, and return whether another run may use the connection."""
        raw = self.connection
        touched = self._touched
        self._touched = False
        if self.vendor != "postgresql":
            return not touched
        if drivers.state_of(raw) != drivers.IDLE or drivers.driver_settings(raw) != self._driver_settings:
            return False
        if not touched:
            return True
        try:
            if not sessions.reset(self):
                return False
            # Django sets the time zone and the role itself whenever it connects, unless it has a pool do so.
            if self.is_pooled:
                self._configure_connection(raw)  # type: ignore[attr-defined]
        except (Error, self.Database.Error):  # type: ignore[attr-defined]
            return False
        return True


def _check_under_watch(alias: str, check: Callable[[Any], None], raw: Any) -> None:
    """Run the check of Django's pool, with the connection visible to `DeadConnections` as `being_checked`."""
    attributes = vars(connections[alias])
    attributes["being_checked"] = drivers.watched(raw)
    try:
        check(raw)
    finally:
        del attributes["being_checked"]
