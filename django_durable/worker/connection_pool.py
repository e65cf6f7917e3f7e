"""The worker's connections for passes. Each pass gets them as if they were new, and gives them back clean."""

import os
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.utils import load_backend

from django_durable import conf
from django_durable.db import drivers, faults, sessions
from django_durable.errors import first_line
from django_durable.log import logger

# After this long unused, a connection may have been dropped, and is tested before a step relies on it.
_STALE = 1.0
# For this long after the server has refused a connection, the worker does not ask for as many again.
_RATIONED = 60.0


class _Idle(NamedTuple):
    raw: Any
    habits: list[Any]
    since: float


class ConnectionPool:
    def __init__(self) -> None:
        # The wrappers that hold a connection now, for `silence` to watch.
        self.lent: set[PooledConnection] = set()
        # Connections that were opened before the latest outage are not used again.
        self.epoch = 0
        # Called in the thread that wants a connection, with whether the engine does. It returns when it may have one.
        self.before_lending: Callable[[bool], None] = lambda for_engine: None
        self._idle: dict[str, list[_Idle]] = {alias: [] for alias in connections}
        self._pools: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._ration, self._rationed_until = 0, 0.0

    def wrapper(self, alias: str, *, own: bool = False) -> "PooledConnection":
        """Django's connection object, new. It draws on the pool, or on Django's pool, when it is first used.

        One of the worker's `own` draws on neither.
        """
        settings = connections.settings[alias]
        if own:
            settings = {**settings, "OPTIONS": dict(settings["OPTIONS"])}
            settings["OPTIONS"].pop("pool", None)
        made: PooledConnection = _lent_class(settings["ENGINE"])(settings, alias)
        made.worker_pool, made.is_own = self, own
        if not own:
            sessions.Session(made, restores=False).begin()
        made.as_made = dict(vars(made)), list(made.execute_wrappers)
        return made

    def ration(self, wanted: int) -> int:
        """How many passes to run at once."""
        return min(wanted, self._ration) if time.monotonic() < self._rationed_until else wanted

    def take(self, alias: str) -> _Idle | None:
        # A forked child must not speak on its parent's connections.
        with suppress(IndexError, KeyError):
            return self._idle[alias].pop() if os.getpid() == self._pid else None
        return None

    def put(self, alias: str, raw: Any, habits: list[Any]) -> bool:
        idle = self._idle.setdefault(alias, [])
        held = len(idle) + self._held(alias) + 1
        if self.ration(held) < held:
            return False
        idle.append(_Idle(raw, habits, time.monotonic()))
        return True

    def drain(self) -> None:
        self.epoch += 1
        for alias in list(self._idle):
            while idle := self.take(alias):
                idle.raw.close()

    def adopt(self, alias: str, pool: Any) -> None:
        """Django's pool tests a connection before a wrapper has it. Unseen by `silence`, that could hang for ever."""
        self._pools[alias] = pool
        # Django makes the pool, whose check has no public setter.
        if (check := pool._check) and getattr(check, "func", None) is not _check_under_watch:
            pool._check = partial(_check_under_watch, alias, check)

    def drain_pool(self, alias: str) -> None:
        """Before psycopg-pool 3.3 there is no way to, and its silent connections are found one by one."""
        if drain := getattr(self._pools.get(alias), "drain", None):
            drain()

    def note_refusal(self, alias: str, error: BaseException) -> None:
        with self._lock:
            if time.monotonic() < self._rationed_until:
                return
            # Fewer than it has, which leaves some for the site.
            self._ration, self._rationed_until = max(self._held(alias) * 3 // 4, 1), time.monotonic() + _RATIONED
        logger.warning(
            "The database %r has no more connections to give, so this worker runs %d passes at a time for now. "
            "Lower --concurrency, or raise the limit: %s",
            alias,
            self._ration,
            first_line(str(error)),
        )

    def _held(self, alias: str) -> int:
        return sum(each.alias == alias and each.connection is not None and not each.is_own for each in list(self.lent))


class PooledConnection(BaseDatabaseWrapper):
    """Mixed into the backend's own class."""

    # A slot, so that it is not among the attributes that it records.
    __slots__ = ("as_made",)
    as_made: tuple[dict[str, Any], list[Any]]
    # None on the copies that Django makes.
    worker_pool: ConnectionPool | None = None
    is_own = False
    # The connection that Django's pool is testing for it.
    on_trial: Any = None
    # It grows with every query.
    uses = 0
    _touched = False
    _epoch = 0
    _habits: list[Any] = []

    @property
    def is_as_new(self) -> bool:
        """Libraries for tenants keep their state in its attributes."""
        return (vars(self), self.execute_wrappers) == self.as_made

    @property
    def is_outdated(self) -> bool:
        return self.connection is not None and self.worker_pool is not None and self._epoch != self.worker_pool.epoch

    def get_connection_params(self) -> dict[str, Any]:
        given: dict[str, Any] = super().get_connection_params()
        patience = min(max(round(conf.get().lease.total_seconds() / 3), 2), 10)
        return {"connect_timeout": patience, **given} if self.vendor == "postgresql" else given

    def get_new_connection(self, conn_params: Any) -> Any:
        pool = self.worker_pool
        if pool is None:
            return super().get_new_connection(conn_params)
        pool.lent.add(self)
        self._epoch = pool.epoch
        if self.is_own:
            return drivers.watched(super().get_new_connection(conn_params))
        pool.before_lending((session := sessions.of(self)) is not None and session.for_engine)
        if self._is_pooled:
            pool.adopt(self.alias, self.pool)  # type: ignore[attr-defined]
        since, waited = time.monotonic(), sessions.time_waited(self)
        give_up, pause = time.monotonic() + conf.get().lease.total_seconds(), 0.02
        while (raw := self._reuse(pool)) is None:
            try:
                raw, self._habits = drivers.watched(super().get_new_connection(conn_params)), []
                break
            except self.Database.OperationalError as error:  # type: ignore[attr-defined]
                # The step may have acted already. Waiting for another pass's connection spares it a second run.
                if not faults.is_refusal_for_room(error) or time.monotonic() > give_up:
                    raise
                pool.note_refusal(self.alias, error)
            # Noted in advance, and with time to connect, since a step's timeout is being watched meanwhile.
            sessions.note_wait(self, waited + time.monotonic() - since + 2)
            time.sleep(random.uniform(0, pause := min(pause * 2, 1)))
        if sessions.time_waited(self) > waited:
            sessions.note_wait(self, waited + time.monotonic() - since)
        return raw

    def _reuse(self, pool: ConnectionPool) -> Any:
        while idle := pool.take(self.alias):
            self.connection, self._habits = idle.raw, idle.habits
            if time.monotonic() - idle.since < _STALE or self.is_usable():
                return idle.raw
            self.connection = None
            idle.raw.close()
        return None

    def init_connection_state(self) -> None:
        super().init_connection_state()
        self._habits = self._habits or drivers.driver_settings(self.connection)
        # The project's receivers, those besides `faults.witness`, are called for each pass. They expect a new session.
        self._touched |= len(connection_created.receivers) > 1

    def ensure_connection(self) -> None:
        super().ensure_connection()
        self.uses += 1
        self._touched |= (session := sessions.of(self)) is not None and not session.for_engine

    def give_back(self) -> None:
        """Let go of the connection. The wrapper takes another if it is used again."""
        pool = self.worker_pool
        assert pool
        if self.connection is not None and not sessions.is_revoked(self):
            if not (self._is_pooled or self.is_outdated) and self._clean():
                raw, self.connection = self.connection, None
                if not pool.put(self.alias, raw, self._habits):
                    raw.close()
            else:
                self.in_atomic_block = self.closed_in_transaction = False
                with suppress(Error):
                    self.close()
        pool.lent.discard(self)

    def _close(self) -> None:
        # Django's pool hands a session on as it is, and throws away one that is closed.
        if self._is_pooled and self.connection is not None and not self._clean():
            self.connection.close()
        super()._close()  # type: ignore[misc]

    @property
    def _is_pooled(self) -> bool:
        return bool(self.settings_dict["OPTIONS"].get("pool"))

    def _clean(self) -> bool:
        """Whether the connection is, or has been made, fit for another run."""
        raw, touched, self._touched = self.connection, self._touched, False
        if self.vendor != "postgresql":
            return not touched
        if drivers.state_of(raw) != drivers.IDLE or drivers.driver_settings(raw) != self._habits:
            return False
        if not touched:
            return True
        try:
            if not sessions.reset(self):
                return False
            # Django sets the time zone and the role itself whenever it connects, unless it has a pool do so.
            if self._is_pooled:
                self._configure_connection(raw)  # type: ignore[attr-defined]
        except self.Database.Error:  # type: ignore[attr-defined]
            return False
        return True


def _check_under_watch(alias: str, check: Callable[[Any], None], raw: Any) -> None:
    attributes = vars(connections[alias])
    attributes["on_trial"] = drivers.watched(raw)
    try:
        check(raw)
    finally:
        del attributes["on_trial"]


def give_back() -> None:
    """Let go of this thread's connections."""
    for alias in connections.settings:
        with suppress(Error):
            each = connections[alias]
            each.give_back() if isinstance(each, PooledConnection) else each.close()


@cache
def _lent_class(engine: str) -> Callable[..., PooledConnection]:
    return type("DatabaseWrapper", (PooledConnection, load_backend(engine).DatabaseWrapper), {})
