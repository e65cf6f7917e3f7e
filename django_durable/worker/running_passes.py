"""The passes in flight. Each finds its thread, its context and its connections as if no other had been there."""

import contextvars
import ctypes
import gc
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import NamedTuple

from django.db import connections

from django_durable import log
from django_durable.errors import first_line, message_of
from django_durable.runs.leases import Claim, Lease, Snapshot
from django_durable.worker import pass_cache
from django_durable.worker.activities import Activities
from django_durable.worker.connection_pool import ConnectionPool, PooledConnection, give_back
from django_durable.worker.pass_cache import CachedPass, PassCache
from django_durable.worker.step_slots import StepSlots
from django_durable.worker.threads import Threads

# A pass that has waited this long for its run's row, which a user's transaction holds, gives up its slot.
_STALLED = 0.5
# After a pass that held this much, memory is handed back to the system.
_LARGE = 16 * 2**20
# How long a step waits for a seat, before its run is left to other workers.
_PATIENCE = 0.1
# Users' code may hold a lock that every seated pass waits for, as a log handler does. So one of its queries in this
# time goes without a seat, once it has waited as long.
_JAMMED = 1.0

_claim: contextvars.ContextVar[Claim] = contextvars.ContextVar("django_durable.claim")


class Grant(NamedTuple):
    wanted: int
    given: int
    wake: Callable[[], object]


class RunningPasses:
    def __init__(
        self,
        concurrency: int,
        pool: ConnectionPool,
        work: Callable[[Claim, list[PooledConnection]], int],
        done: Callable[[float], None],
    ) -> None:
        self.concurrency = concurrency
        self._pool = pool
        self._work = work
        self._done = done
        self.activities = Activities(concurrency)
        self._context = contextvars.copy_context()
        self._lock = threading.Lock()
        # Set while no pass is in flight.
        self.emptied = threading.Event()
        self._threads = Threads("durable-pass")
        # A run's pass can linger after it has handed the run back, and this worker has claimed it again.
        self._slots: set[Claim] = set()
        self._newest: dict[str, Lease] = {}
        # Of the passes whose branches have several steps to run.
        self._grants: dict[Claim, Grant] = {}
        # The highest priority among the runs that may be waiting for a slot.
        self.awaited: int | None = None
        self._step_slots = StepSlots(concurrency, self._withheld)
        self._cache = PassCache()
        self._unjammed_at = -inf
        pool.before_lending = self._sit_for_connection

    def __len__(self) -> int:
        return len(self._slots)

    def leases(self) -> list[Lease]:
        return list(self._newest.values())

    def superseded(self) -> list[Lease]:
        """Of the passes whose runs this worker has claimed again, as after a rewind. A step of theirs may go on."""
        return [claim.lease for claim in list(self._slots) if not self.holds(claim.lease)]

    def holds(self, lease: Lease) -> bool:
        return self._newest.get(lease.run_id) is lease

    def room(self, now: float) -> int:
        width = self._pool.ration(self.concurrency)
        # Runs that have begun go before those that have not, unless those are more urgent.
        extra = [each.given if self._yields(claim) else each.wanted for claim, each in list(self._grants.items())]
        room = width - len(self._slots) - sum(extra) + len(extra)
        if width == self.concurrency and not extra:
            room += self._step_slots.passes_to_spare()
        if room <= 0:
            room += min(self._stalled(now), width)
        return max(room, 0)

    def _stalled(self, now: float) -> int:
        return sum(now - (claim.lease.stalled_since or now) > _STALLED for claim in list(self._slots))

    def _withheld(self) -> int:
        """Branches have more seats than their passes' own, and a stalled pass lends out its own."""
        granted = sum(each.given - 1 for each in list(self._grants.values())) if self._grants else 0
        is_full = len(self._step_slots) + granted >= self.concurrency
        return granted - (min(self._stalled(time.monotonic()), self.concurrency) if is_full else 0)

    def acquire_slot(self, claim: Claim) -> bool:
        return self._step_slots.take(claim, _PATIENCE)

    def _sit_for_connection(self, for_engine: bool) -> None:
        if claim := _claim.get(None):
            since = time.monotonic()
            while claim in self._slots and not self.acquire_slot(claim):
                with self._lock:
                    if not for_engine and (now := time.monotonic()) > max(since, self._unjammed_at) + _JAMMED:
                        self._unjammed_at = now
                        return
            # A thread that a step has left behind may outlast its pass.
            if claim not in self._slots:
                self.release_slot(claim)

    def release_slot(self, claim: Claim) -> None:
        self._step_slots.leave(claim)

    def _yields(self, claim: Claim) -> bool:
        return (awaited := self.awaited) is not None and awaited > claim.run.priority

    def grant(self, claim: Claim, wanted: int, in_use: int, wake: Callable[[], object]) -> int:
        """A pass has one slot of its own, and is given free ones for as long as it wants them."""
        with self._lock:
            had, yields = self._grants.pop(claim, Grant(1, 1, wake)), self._yields(claim)
            taken = len(self._slots) + sum(each.given - 1 for each in self._grants.values())
            free = self._pool.ration(self.concurrency) - taken
            given = min(wanted, max(in_use, free, 1) if yields else max(had.given, free + 1))
            if wanted > 1:
                self._grants[claim] = Grant(wanted, given, wake)
        if given < had.given:
            self._wake_those_who_want()
        if wanted < min(had.wanted, self.concurrency) or (yields and given < had.given):
            self._done(inf)
        return given

    def _wake_those_who_want(self) -> None:
        for each in list(self._grants.values()):
            if each.given < each.wanted:
                each.wake()

    def start(self, claim: Claim) -> None:
        with self._lock:
            self._newest[claim.lease.run_id] = claim.lease
            if cached := self._cache.pop(claim.run.run_id):
                if cached.fits(claim.run):
                    cached.claim.run, cached.claim.lease, cached.goes_on = claim.run, claim.lease, True
                self._call(cached)
                if cached.goes_on:
                    return
            self._enter(claim)
        self._threads.run(partial(self._context.copy().run, self._run, claim), partial(self._leave, claim))

    def _enter(self, claim: Claim) -> None:
        self.emptied.clear()
        self._slots.add(claim)
        self.activities.begin(claim)

    def cache_pass(self, claim: Claim, size: int, fits: Callable[[Snapshot], bool]) -> bool:
        give_back()
        self.release_slot(claim)
        cached, due_again_at = CachedPass(claim, size, fits), claim.lease.due_again_at
        with self._lock:
            if not (self.holds(claim.lease) and self._cache.add(cached)):
                return False
            self._vacate(claim)
            self._call_excess()
        self._announce_room(due_again_at)
        if not cached.called.wait(pass_cache.SECONDS):
            with self._lock:
                if not cached.called.is_set():
                    self._cache.pop(claim.run.run_id)
                    self._call(cached)
        return cached.goes_on

    def keep_no_more(self) -> None:
        with self._lock:
            self._cache.close()
            self._call_excess()

    def _call_excess(self) -> None:
        for cached in self._cache.pop_excess():
            self._call(cached)

    def _call(self, cached: CachedPass) -> None:
        """It is in flight again even if it only unwinds, since that runs users' code."""
        self._enter(cached.claim)
        cached.called.set()

    def close(self) -> None:
        self._threads.close()

    def _run(self, claim: Claim) -> None:
        _claim.set(claim)
        try:
            if self._work(claim, self.connect()) > _LARGE:
                _return_memory()
        except BaseException as error:
            reason = f"{type(error).__name__}: {first_line(message_of(error))}"
            log.event(claim.run, "was cut short, and will be taken over: %s", reason, level=logging.ERROR)
        finally:
            give_back()

    def _leave(self, claim: Claim) -> None:
        with self._lock:
            self._vacate(claim)
        self._step_slots.leave(claim)
        self._announce_room(claim.lease.due_again_at)

    def _vacate(self, claim: Claim) -> None:
        self._slots.remove(claim)
        self.activities.end(claim)
        self._grants.pop(claim, None)
        if self.holds(claim.lease):
            del self._newest[claim.lease.run_id]
        if not self._slots:
            self.emptied.set()

    def _announce_room(self, due_again_at: float) -> None:
        self._wake_those_who_want()
        self._done(due_again_at)

    def connect(self) -> list[PooledConnection]:
        """Give this thread wrappers that nothing has used."""
        wrappers = []
        for alias in connections.settings:
            found = connections[alias]
            if not (isinstance(found, PooledConnection) and found.is_as_new):
                connections[alias] = found = self._pool.wrapper(alias)
            wrappers.append(found)
        return wrappers


def _return_memory() -> None:
    gc.collect()
    # glibc keeps what each thread has freed, for good. Other allocators have no such call, and need none.
    with suppress(AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
