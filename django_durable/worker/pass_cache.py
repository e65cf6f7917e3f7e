"""The passes that stay in memory after their runs were suspended. They hold no slot, lease or connection."""

import time
from collections.abc import Callable, Iterator

from django_durable.runs.leases import Claim, Snapshot
from django_durable.waiting import Wakeup

_SECONDS = 60.0
_BYTES = 8 * 2**20
# A pass that is larger than the whole cache, up to this size, may stay there alone.
_LARGEST_BYTES = 18 * 2**20
# What a pass counts for if it holds a thread of its own.
_THREAD_BYTES = 2**20


class CachedPass:
    """A pass that waits on `woken`, and then continues if `resumes` is set, or else unwinds."""

    def __init__(self, claim: Claim, size: int, fits: Callable[[Snapshot], bool], *, has_thread: bool) -> None:
        """`fits` says whether the pass could go on with its run as a later claim finds it."""
        self.claim = claim
        self.size = size + (_THREAD_BYTES if has_thread else 0)
        self.fits = fits
        self.resumes = False
        self.woken = Wakeup()
        self.since = time.monotonic()


class PassCache:
    """The cached passes by run id, oldest first. It is not thread-safe: the caller holds a lock."""

    def __init__(self) -> None:
        self._cache: dict[str, CachedPass] = {}
        self._size = 0
        self._is_closed = False

    def add(self, cached: CachedPass) -> bool:
        if self._is_closed or cached.size > _LARGEST_BYTES:
            return False
        self._cache[cached.claim.run.run_id] = cached
        self._size += cached.size
        return True

    def pop(self, run_id: str) -> CachedPass | None:
        cached = self._cache.pop(run_id, None)
        if cached:
            self._size -= cached.size
        return cached

    def close(self) -> None:
        self._is_closed = True

    def pop_excess(self) -> Iterator[CachedPass]:
        """Remove and yield the oldest passes until the cache is within its limits, or all of them once it is closed."""
        while self._cache:
            run_id, oldest = next(iter(self._cache.items()))
            is_too_large = self._size > _BYTES and len(self._cache) > 1
            if not (self._is_closed or is_too_large or time.monotonic() - oldest.since > _SECONDS):
                return
            self.pop(run_id)
            yield oldest
