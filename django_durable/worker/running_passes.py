"""The passes in flight. Each gets a thread, a context and connections with nothing left in them by an earlier pass."""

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
# After a pass that held this many bytes, memory is handed back to the system.
_LARGE = 16 * 2**20
# How long a step waits for a step slot before its run is left to other workers.
_SLOT_TIMEOUT = 0.1
# To avoid deadlock, one user query per this many seconds may go without a step slot, after waiting that long. Users'
# code may hold a lock, such as a log handler's, that every pass with a slot is waiting for.
_BYPASS_SECONDS = 1.0

_claim: contextvars.ContextVar[Claim] = contextvars.ContextVar("django_durable.claim")


class Grant(NamedTuple):
    """How many steps a pass wants to run at once, how many it may, and how to wake it when there may be room."""

    wanted: int
    given: int
    wake: Callable[[], object]


class RunningPasses:
    """Runs each claimed pass in a thread, and shares the worker's step slots among the passes."""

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
        # The passes in flight. A run can have two: an old pass may still be there when this worker claims the run
        # again.
        self._in_flight: set[Claim] = set()
        self._newest: dict[str, Lease] = {}
        # The slots granted to passes whose branches have several steps to run.
        self._grants: dict[Claim, Grant] = {}
        # The highest priority among the runs that may be waiting for a slot.
        self.awaited: int | None = None
        self._step_slots = StepSlots(concurrency, self._withheld)
        self._cache = PassCache()
        self._bypassed_at = -inf
        pool.before_lending = self._acquire_slot_for_connection

    def __len__(self) -> int:
        return len(self._in_flight)

    def leases(self) -> list[Lease]:
        return list(self._newest.values())

    def superseded(self) -> list[Lease]:
        """Return the old leases of runs that this worker has claimed again, as after a rewind.

        Their steps may still run.
        """
        return [claim.lease for claim in list(self._in_flight) if not self.holds(claim.lease)]

    def holds(self, lease: Lease) -> bool:
        """Return whether this is the worker's newest lease on its run."""
        return self._newest.get(lease.run_id) is lease

    def room(self, now: float) -> int:
        """Return how many more runs the worker may claim now."""
        width = self._pool.ration(self.concurrency)
        # Runs that have begun go before those that have not, unless those are more urgent.
        extra = [each.given if self._yields(claim) else each.wanted for claim, each in list(self._grants.items())]
        room = width - len(self._in_flight) - sum(extra) + len(extra)
        if width == self.concurrency and not extra:
            room += self._step_slots.passes_to_spare()
        if room <= 0:
            room += min(self._stalled(now), width)
        return max(room, 0)

    def _stalled(self, now: float) -> int:
        """Count the passes that have waited too long for the lock on their run's row."""
        return sum(now - (claim.lease.stalled_since or now) > _STALLED for claim in list(self._in_flight))

    def _withheld(self) -> int:
        """Return how many step slots are unavailable: the extra ones granted to branches, less stalled passes'."""
        granted = sum(each.given - 1 for each in list(self._grants.values())) if self._grants else 0
        is_full = len(self._step_slots) + granted >= self.concurrency
        return granted - (min(self._stalled(time.monotonic()), self.concurrency) if is_full else 0)

    def acquire_slot(self, claim: Claim) -> bool:
        return self._step_slots.take(claim, _SLOT_TIMEOUT)

    def _acquire_slot_for_connection(self, for_engine: bool) -> None:
        """Block until the calling pass has a step slot, which it needs before it takes a connection."""
        claim = _claim.get(None)
        if claim:
            since = time.monotonic()
            while claim in self._in_flight and not self.acquire_slot(claim):
                with self._lock:
                    now = time.monotonic()
                    if not for_engine and now > max(since, self._bypassed_at) + _BYPASS_SECONDS:
                        self._bypassed_at = now
                        return
            # A thread that a step has left behind may outlast its pass, and must not keep a slot.
            if claim not in self._in_flight:
                self.release_slot(claim)

    def release_slot(self, claim: Claim) -> None:
        self._step_slots.leave(claim)

    def _yields(self, claim: Claim) -> bool:
        """Return whether a run of higher priority may be waiting for a slot."""
        awaited = self.awaited
        return awaited is not None and awaited > claim.run.priority

    def grant(self, claim: Claim, wanted: int, in_use: int, wake: Callable[[], object]) -> int:
        """Return how many steps a pass may run at once.

        It has one slot of its own, and gets free ones while it wants them.
        """
        with self._lock:
            had = self._grants.pop(claim, Grant(1, 1, wake))
            yields = self._yields(claim)
            taken = len(self._in_flight) + sum(each.given - 1 for each in self._grants.values())
            free = self._pool.ration(self.concurrency) - taken
            given = min(wanted, max(in_use, free, 1) if yields else max(had.given, free + 1))
            if wanted > 1:
                self._grants[claim] = Grant(wanted, given, wake)
        if given < had.given:
            self._wake_waiting_passes()
        if wanted < min(had.wanted, self.concurrency) or (yields and given < had.given):
            self._done(inf)
        return given

    def _wake_waiting_passes(self) -> None:
        for each in list(self._grants.values()):
            if each.given < each.wanted:
                each.wake()

    def start(self, claim: Claim) -> None:
        """Resume the run's cached pass if that can continue, or else start a new pass in a thread."""
        with self._lock:
            self._newest[claim.lease.run_id] = claim.lease
            cached = self._cache.pop(claim.run.run_id)
            if cached:
                if cached.fits(claim.run):
                    cached.claim.run = claim.run
                    cached.claim.lease = claim.lease
                    cached.resumes = True
                self._wake_cached(cached)
                if cached.resumes:
                    return
            self._enter(claim)
        self._threads.run(partial(self._context.copy().run, self._run, claim), partial(self._leave, claim))

    def _enter(self, claim: Claim) -> None:
        self.emptied.clear()
        self._in_flight.add(claim)
        self.activities.begin(claim)

    def cache_pass(self, claim: Claim, size: int, fits: Callable[[Snapshot], bool]) -> bool:
        """Keep the calling pass in the cache, and block.

        Return True if a new claim resumes it, or False if it must unwind.
        """
        give_back()
        self.release_slot(claim)
        cached = CachedPass(claim, size, fits)
        due_again_at = claim.lease.due_again_at
        with self._lock:
            if not (self.holds(claim.lease) and self._cache.add(cached)):
                return False
            self._remove(claim)
            self._evict_excess()
        self._announce_room(due_again_at)
        if not cached.woken.wait(pass_cache.SECONDS):
            with self._lock:
                if not cached.woken.is_set():
                    self._cache.pop(claim.run.run_id)
                    self._wake_cached(cached)
        return cached.resumes

    def keep_no_more(self) -> None:
        """Close the pass cache, and make every cached pass unwind."""
        with self._lock:
            self._cache.close()
            self._evict_excess()

    def _evict_excess(self) -> None:
        for cached in self._cache.pop_excess():
            self._wake_cached(cached)

    def _wake_cached(self, cached: CachedPass) -> None:
        """Wake a cached pass. It counts as in flight even if it only unwinds, since unwinding runs users' code."""
        self._enter(cached.claim)
        cached.woken.set()

    def close(self) -> None:
        self._threads.close()

    def _run(self, claim: Claim) -> None:
        """Run one pass in the calling thread, log any error that escapes it, and release its connections."""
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
            self._remove(claim)
        self._step_slots.leave(claim)
        self._announce_room(claim.lease.due_again_at)

    def _remove(self, claim: Claim) -> None:
        self._in_flight.remove(claim)
        self.activities.end(claim)
        self._grants.pop(claim, None)
        if self.holds(claim.lease):
            del self._newest[claim.lease.run_id]
        if not self._in_flight:
            self.emptied.set()

    def _announce_room(self, due_again_at: float) -> None:
        self._wake_waiting_passes()
        self._done(due_again_at)

    def connect(self) -> list[PooledConnection]:
        """Give this thread connection objects that nothing has used, and return them."""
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
