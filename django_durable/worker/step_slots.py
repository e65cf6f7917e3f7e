"""What `--concurrency` bounds: the passes that are in a step or hold a connection.

A pass that only waits for its commit has no seat. So while steps are quick, several passes share each one, and many
share each commit. While they are slow there is a seat for every pass, and the other runs are left to other workers.
"""

import threading
import time
from collections.abc import Callable

from django_durable.runs.leases import Claim

# With more in flight than this, a commit is shared no better.
_PASSES = 64
_PASSES_PER_SEAT = 8
# A seat that is left within this time was taken for quick work. It takes so many of those to add a pass to each seat.
_QUICK, _STREAK = 0.005, 8


class StepSlots:
    def __init__(self, count: int, withheld: Callable[[], int]) -> None:
        """`withheld` is how many of them are not to be had just now."""
        self._count = count
        self._withheld = withheld
        # With one seat, runs go strictly one after the other.
        self._deepest = 1 if count == 1 else max(min(_PASSES // count, _PASSES_PER_SEAT), 1)
        self._streak = 0
        self._since: dict[Claim, float] = {}
        self._freed = threading.Condition(threading.Lock())

    def __len__(self) -> int:
        return len(self._since)

    def passes_to_spare(self) -> int:
        """How many more than one for each seat may be in flight."""
        return max(self._count - len(self._since), 0) * (self._streak // _STREAK)

    def take(self, claim: Claim, patience: float) -> bool:
        """Whether the pass has one, at the latest after that many seconds."""
        if claim in self._since:
            return True
        with self._freed:
            if not self._freed.wait_for(self._has_free, patience):
                self._streak = 0
                return False
            self._since[claim] = time.monotonic()
            return True

    def _has_free(self) -> bool:
        return len(self._since) + self._withheld() < self._count

    def leave(self, claim: Claim) -> None:
        if (since := self._since.pop(claim, None)) is None:
            return
        is_quick = time.monotonic() - since < _QUICK
        with self._freed:
            self._streak = min(self._streak + 1, self._deepest * _STREAK - 1) if is_quick else self._streak // 2
            self._freed.notify()
