"""The step slots, which `--concurrency` limits. A pass needs one to run a step or to hold a connection.

A pass that is only waiting for its commit has no slot. So while steps are quick, several passes share each slot, and
many share each commit. While steps are slow there is one pass for each slot, and the other runs are left to other
workers.
"""

import threading
import time
from collections.abc import Callable

from django_durable.runs.leases import Claim

# More passes in flight than this do not share commits any better.
_PASSES = 64
_PASSES_PER_SLOT = 8
# A slot that is released within this many seconds was taken for quick work.
_QUICK = 0.005
# It takes this many quick releases to allow one more pass for each slot.
_STREAK = 8


class StepSlots:
    def __init__(self, count: int, withheld: Callable[[], int]) -> None:
        """`withheld` returns how many of the slots are unavailable just now."""
        self._count = count
        self._withheld = withheld
        # With one slot, runs go strictly one after the other.
        self._max_passes_per_slot = 1 if count == 1 else max(min(_PASSES // count, _PASSES_PER_SLOT), 1)
        self._streak = 0
        self._taken_at: dict[Claim, float] = {}
        self._freed = threading.Condition(threading.Lock())

    def __len__(self) -> int:
        return len(self._taken_at)

    def passes_to_spare(self) -> int:
        """Return how many passes may be in flight beyond one for each slot."""
        return max(self._count - len(self._taken_at), 0) * (self._streak // _STREAK)

    def take(self, claim: Claim, timeout: float) -> bool:
        """Take a slot for the pass unless it has one, waiting up to `timeout` seconds.

        Return whether it has one now.
        """
        if claim in self._taken_at:
            return True
        with self._freed:
            if not self._freed.wait_for(self._has_free, timeout):
                self._streak = 0
                return False
            self._taken_at[claim] = time.monotonic()
            return True

    def _has_free(self) -> bool:
        return len(self._taken_at) + self._withheld() < self._count

    def leave(self, claim: Claim) -> None:
        """Release the pass's slot, if it has one, and record whether its work was quick."""
        since = self._taken_at.pop(claim, None)
        if since is None:
            return
        is_quick = time.monotonic() - since < _QUICK
        with self._freed:
            if is_quick:
                self._streak = min(self._streak + 1, self._max_passes_per_slot * _STREAK - 1)
            else:
                self._streak //= 2
            self._freed.notify()
