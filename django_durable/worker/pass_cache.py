"""The passes that linger after their runs were suspended. Each holds a thread, and no slot, lease or connection."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from django_durable.runs.leases import Claim, Snapshot

SECONDS = 60.0
_PASSES = 16
_BYTES = 16 * 2**20


@dataclass(slots=True, eq=False)
class CachedPass:
    claim: Claim
    size: int
    # Whether the pass could go on with its run as a later claim finds it.
    fits: Callable[[Snapshot], bool]
    goes_on: bool = False
    called: threading.Event = field(default_factory=threading.Event)


class PassCache:
    """By run, oldest first. The caller keeps other threads out."""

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
        berths = self._cache
        while berths and (self._is_closed or len(berths) > _PASSES or sum(e.size for e in berths.values()) > _BYTES):
            yield berths.pop(next(iter(berths)))
