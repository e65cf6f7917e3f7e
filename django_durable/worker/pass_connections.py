"""The connection objects of one pass, or of one step in a branch, and the slots that they need before they connect.

A connection that users' code opens may stay open for the pass's next step, so the pass keeps a step slot with it. One
that is borrowed, for the engine's queries or by an async step, needs no step slot and goes back at once.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from django.db import Error, connections

from django_durable import waiting
from django_durable.db import sessions
from django_durable.waiting import Wakeup
from django_durable.worker.connection_pool import ConnectionPool, PooledConnection
from django_durable.worker.slots import Request, Share

# If no slot has come free for this many seconds, one query goes ahead without. Its code may hold a lock, such as a log
# handler's, that everything with a slot is waiting for.
_DEADLOCK_SECONDS = 5.0
# The engine's queries do so sooner, so that slow steps which hold every connection do not hold up signals and timers.
_ENGINE_SECONDS = 0.25


class PassConnections:
    """One connection object for each database. Only one thread uses them at a time."""

    def __init__(
        self, pool: ConnectionPool, share: Share, before_connecting: Callable[[bool], None] | None = None
    ) -> None:
        """`share` is the pass's share of the connection slots. `before_connecting` is told whether one is borrowed."""
        self._pool = pool
        self._share = share
        self._before_connecting = before_connecting
        self._is_borrowing = False
        self._patience = _DEADLOCK_SECONDS
        self._is_closed = False
        # The slot of a borrowed connection, or of a branch's step.
        self._request: Request | None = None
        # Whether these are the pass's own, whose slot its steps in branches may use too.
        self.keeps_slot = False
        self.wrappers = pool.unused_wrappers(self)

    def install(self) -> None:
        """Make these the calling thread's connections."""
        for each in self.wrappers:
            connections[each.alias] = each

    @property
    def are_open(self) -> bool:
        return any(each.connection is not None for each in self.wrappers)

    def take_slot(self, wrapper: PooledConnection) -> None:
        """Block until the wrapper may connect."""
        share = self._share
        if self._before_connecting:
            self._before_connecting(self._is_borrowing)
        if self._request or (self.keeps_slot and share.kept_since is not None):
            return
        began = time.monotonic()
        waited = sessions.connection_wait_seconds(wrapper)
        # Record the wait in advance, since the step's timeout is being watched meanwhile.
        request = wait_for_slot(
            share, self._patience, lambda: sessions.note_wait(wrapper, waited + time.monotonic() - began + 2)
        )
        if sessions.connection_wait_seconds(wrapper) > waited:
            sessions.note_wait(wrapper, waited + time.monotonic() - began)
        if self._is_closed:
            # A thread that a step has left behind must not keep a slot.
            request.release()
        elif self.keeps_slot and not self._is_borrowing:
            share.slots.keep(share)
            request.release()
        else:
            self._request = request

    @contextmanager
    def borrowing(self, *, for_engine: bool) -> Iterator[None]:
        """Give back, when the block ends, any connection that is first opened within it."""
        if self._is_borrowing or self._request or self.are_open:
            yield
            return
        self._is_borrowing = True
        self._patience = _ENGINE_SECONDS if for_engine else _DEADLOCK_SECONDS
        try:
            yield
        finally:
            if self._request:
                self.give_back()
            self._is_borrowing = False
            self._patience = _DEADLOCK_SECONDS

    def give_back_if_borrowed(self) -> None:
        """Give back the borrowed connections early, unless their user may rely on something in their sessions."""
        if self._is_borrowing and self._request and all(each.is_replaceable for each in self.wrappers):
            self.give_back()

    def give_back(self, wanted: Callable[[PooledConnection], bool] = lambda wrapper: True) -> None:
        """Return the wanted connections to the pool, and the slot too if none stays open."""
        lent = [each for each in self.wrappers if each in self._pool.lent and wanted(each)]
        if lent:
            waiting.call_blocking(_give_back, lent)
        if not self.are_open:
            self._release_slot()

    def _release_slot(self) -> None:
        request = self._request
        self._request = None
        if request:
            request.release()
        if self.keeps_slot:
            self._share.slots.let_go(self._share)

    def close_others(self) -> None:
        """Close the calling thread's connections to databases that a step has added to the settings."""
        if len(connections.settings) != len(self.wrappers):
            for each in connections.all(initialized_only=True):
                if each not in self.wrappers:
                    del connections[each.alias]
                    with suppress(Error):
                        each.close()

    def close(self, *, reuses: bool = True) -> None:
        """Give everything back for good. With `reuses`, wrappers that were never used may go to another pass."""
        if self._is_closed:
            return
        self._is_closed = True
        self.give_back()
        self._release_slot()
        self.keeps_slot = False
        # This reference would form a cycle with the pass.
        self._before_connecting = None
        if reuses:
            self._pool.reuse_wrappers(self.wrappers)


def _give_back(wrappers: list[PooledConnection]) -> None:
    for each in wrappers:
        with suppress(Error):
            each.give_back()


def wait_for_slot(
    share: Share, patience: float | None = None, while_waiting: Callable[[], object] = lambda: None
) -> Request:
    """Block until the pass is granted a slot for a query, and return the request.

    It may get an extra slot once none has come free for `patience` seconds.
    """
    patience = patience or _DEADLOCK_SECONDS
    slots = share.slots
    while True:
        answered = Wakeup()
        request = slots.request(share, lambda _, answered=answered: answered.set())  # type: ignore[misc]
        while not answered.is_set:
            while_waiting()
            if time.monotonic() - slots.moved_at > patience:
                slots.grant_extra(request)
            answered.wait(patience / 10)
        # A refusal is meant for a step. The code that makes a query cannot be handed back.
        if request.is_granted:
            return request
