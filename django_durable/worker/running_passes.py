"""The list of a worker's passes: those in flight, and those that stay in memory while their runs are suspended."""

import threading
from collections.abc import Callable
from math import inf

from django_durable.runs.leases import Claim, Lease
from django_durable.worker.activities import Activities
from django_durable.worker.capacity import Capacity
from django_durable.worker.connection_pool import ConnectionPool
from django_durable.worker.pass_cache import CachedPass, PassCache

# A pass that has waited this long for its run's row, which a user's transaction holds, no longer counts.
_STALLED_SECONDS = 0.5


class RunningPasses:
    """Knows which runs this worker has, and how many more it may claim. Any thread may call its methods."""

    def __init__(self, capacity: Capacity, pool: ConnectionPool, on_room: Callable[[float], None]) -> None:
        """`on_room` is called when there may be room for another run, with the time at which one is due again."""
        self.capacity = capacity
        self._pool = pool
        self._on_room = on_room
        self.activities = Activities(capacity)
        self._lock = threading.Lock()
        # Set while no pass is in flight.
        self.emptied = threading.Event()
        # A run can have two passes in flight: an old one may still be there when this worker claims the run again.
        self._in_flight: set[Claim] = set()
        self._newest: dict[str, Lease] = {}
        self._cache = PassCache()
        # How many passes wait for a lock or are stuck in workflow code, as of the latest `review`.
        self._held_up = 0

    def __len__(self) -> int:
        return len(self._in_flight)

    def count_busy(self) -> int:
        """Count the passes in flight that may soon write or end."""
        capacity = self.capacity
        # A step that queries keeps its slot for a while, so those behind it are not about to write.
        queued = len(capacity.steps.waiters) if capacity.connections.used else 0
        return len(self._in_flight) - len(capacity.async_steps.holders) - queued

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

    def room(self) -> int:
        """Return how many more runs the worker may claim now."""
        width = self._pool.ration(self.capacity.concurrency)
        return self.capacity.room(max(len(self._in_flight) - self._held_up, 0), width)

    def announce_room(self) -> None:
        self._on_room(inf)

    def review(self, now: float, stuck: int) -> None:
        """Do what depends on the passing of time. `stuck` is the number of passes whose workflow code does not end."""
        width = self._pool.ration(self.capacity.concurrency)
        stalled = sum(now - (claim.lease.stalled_since or now) > _STALLED_SECONDS for claim in list(self._in_flight))
        stalled = min(stalled, width)
        self.capacity.resize(width + stalled)
        self.capacity.refuse_surplus(now)
        held_up_before = self._held_up
        self._held_up = stalled + min(stuck, 8 * width)
        if self._held_up > held_up_before:
            self.announce_room()
        with self._lock:
            self._evict_excess()

    def enter(self, claim: Claim) -> bool:
        """Count a new claim as in flight. Return True if the run's cached pass has taken it over, and goes on."""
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
                    return True
            self._add(claim)
            return False

    def leave(self, claim: Claim) -> None:
        with self._lock:
            self._remove(claim)
        self._on_room(claim.lease.due_again_at)

    def suspend(self, cached: CachedPass) -> bool:
        """Move a pass into the cache, which sets its `woken` in the end. Return False if the cache does not take it."""
        claim = cached.claim
        due_again_at = claim.lease.due_again_at
        with self._lock:
            if not (self.holds(claim.lease) and self._cache.add(cached)):
                return False
            self._remove(claim)
            self._evict_excess()
        self._on_room(due_again_at)
        return True

    def close_cache(self) -> None:
        """Make every cached pass unwind, and cache no more."""
        with self._lock:
            self._cache.close()
            self._evict_excess()

    # The caller of these holds the lock.

    def _add(self, claim: Claim) -> None:
        if not self._in_flight:
            self.emptied.clear()
        self._in_flight.add(claim)
        self.activities.begin(claim)

    def _remove(self, claim: Claim) -> None:
        self._in_flight.remove(claim)
        self.activities.end(claim)
        if self.holds(claim.lease):
            del self._newest[claim.lease.run_id]
        if not self._in_flight:
            self.emptied.set()

    def _evict_excess(self) -> None:
        for cached in self._cache.pop_excess():
            self._wake_cached(cached)

    def _wake_cached(self, cached: CachedPass) -> None:
        """Wake a cached pass. It counts as in flight even if it only unwinds, since unwinding runs users' code."""
        self._add(cached.claim)
        cached.woken.set()
