"""The passes that stay in memory after their runs were suspended.

Each holds a thread, but no slot, lease or connection.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from django_durable.runs.leases import Claim, Snapshot

SECONDS = 60.0
_PASSES = 16
_BYTES = 16 * 2**20


@dataclass(slots=True, eq=False)
class CachedPass:
    """A pass whose thread waits on `woken`, and then continues if `resumes` is set, or else unwinds."""

    claim: Claim
    size: int
    # Whether the pass could go on with its run as a later claim finds it.
    fits: Callable[[Snapshot], bool]
    resumes: bool = False
    woken: threading.Event = field(default_factory=threading.Event)


class PassCache:
    """The cached passes by run id, oldest first. It is not thread-safe: the caller holds a lock."""

    def __init__(self) -> None:
        self._cache: dict[str, CachedPass] = {}
        self._is_closed = False

    def add(self, cached: CachedPass) -> bool:
        if self._is_closed or cached.size > _BYTES:
            return False
        self._cache[cached.claim.run.run_id] = cached
        return True

    def pop(self, run_id: str) -> CachedPass | None:
        return self._cache.pop(run_id, None)

    def close(self) -> None:
        self._is_closed = True

    def pop_excess(self) -> Iterator[CachedPass]:
        """Remove and yield the oldest passes until the cache is within its limits, or all of them once it is closed."""
        while self._cache and (self._is_closed or self._is_over_limit()):
            yield self._cache.pop(next(iter(self._cache)))

    def _is_over_limit(self) -> bool:
        return len(self._cache) > _PASSES or sum(each.size for each in self._cache.values()) > _BYTES
