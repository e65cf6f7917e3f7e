"""Keeps apart the runs that were in a worker when it crashed, so that only the run that causes crashes gets blocked."""

from collections.abc import Callable, Iterable

from django_durable import bounds
from django_durable.runs.leases import Lease


def admits(lease: Lease, in_flight: Callable[[], Iterable[Lease]], concurrency: int) -> bool:
    """Return whether a run may start beside the passes in flight, given how many crashes each has been in.

    Two crashes may be chance. After three, runs go in smaller groups, and after four a run goes with no other suspect.
    """
    if lease.crashes < bounds.CRASHES - 3:
        return True
    others = [each.crashes for each in in_flight() if each.run_id != lease.run_id]
    suspects = [crashes for crashes in others if crashes >= bounds.CRASHES - 3]
    if suspects and max(lease.crashes, *suspects) >= bounds.CRASHES - 1:
        return False
    group = sum(crashes >= bounds.CRASHES - 2 for crashes in suspects)
    return lease.crashes < bounds.CRASHES - 2 or group < max(concurrency // 2, 1)
