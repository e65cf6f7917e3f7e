"""Counts the runs that ended in each hour, after the fact, so that the Overview need not read those runs."""

from collections import Counter
from collections.abc import Sequence

from django.db.models import F, Max
from django.db.models.functions import Greatest

from django_durable import bounds, db, instants, tenancy
from django_durable.db import locking
from django_durable.features.monitoring import statements
from django_durable.features.monitoring.counting import NO_LIMIT
from django_durable.features.monitoring.models import HourlyCount
from django_durable.features.monitoring.statements import HOUR
from django_durable.runs.run_model import Run

HOURS = 24
# A run's ending is committed a little after its `ended_at`. Counting stays this far behind, so that it misses none.
_COMMIT_DELAY = 5 * instants.SECOND
# About this many runs are counted at a time, because the thread that counts also commits the worker's writes.
_BATCH_SIZE = 20_000


def first_hour(now: int) -> int:
    """Return the earliest hour that the Overview's chart shows, in hours since the epoch."""
    return now // HOUR - HOURS + 1


@tenancy.within(tenancy.EVERY_TENANT)
def advance(now: int) -> bool:
    """Add the next batch of ended runs to the hourly counts, and return whether there may be more to add.

    Nothing is added while the uncounted runs are few enough for the Overview to read them itself.
    """
    since = max(_counted_until(), first_hour(now) * HOUR - 1)
    until = now - _COMMIT_DELAY

    def nth_ended_at(skip: int) -> int | None:
        return next((row[0] for row in statements.nth_ending(since=since, until=until, skip=skip)), None)

    if nth_ended_at(bounds.CHARTED // 4) is None:
        return False
    first = nth_ended_at(0)
    if first is None:
        return False
    hour = first // HOUR
    end = min(nth_ended_at(_BATCH_SIZE) or until, (hour + 1) * HOUR - 1)
    endings = statements.endings(since=since, until=end, limit=NO_LIMIT)
    counts = {status: F(status) + count for _hour, status, count in endings}
    with locking.engine_transaction():
        HourlyCount.objects.bulk_create([HourlyCount(hour=hour)], ignore_conflicts=True)
        # If several workers counted the same runs at once, only the first worker's update matches.
        HourlyCount.objects.filter(hour=hour, counted_until__lte=since).update(counted_until=end, **counts)
        HourlyCount.objects.filter(hour__lt=first_hour(now)).delete()
    return end < until


def _counted_until() -> int:
    return int(HourlyCount.objects.aggregate(until=Max("counted_until"))["until"] or 0)


def take_back(run_ids: Sequence[str]) -> None:
    """Take the endings of runs that are being reopened out of the counts, so that each run is counted once."""
    until = _counted_until()
    if not until:
        return
    endings = Run.unscoped.filter(pk__in=run_ids).values_list("ended_at", "status")
    ended = [(instants.from_datetime(ended_at), status) for ended_at, status in endings if ended_at]
    counted = Counter((moment // HOUR, status) for moment, status in ended if moment <= until)
    # After the commit, since a worker would otherwise wait for the caller's transaction to release the hour's row.
    db.connection().on_commit(lambda: _subtract(counted), robust=True)


def _subtract(counted: Counter[tuple[int, str]]) -> None:
    for (hour, status), count in counted.items():
        HourlyCount.objects.filter(hour=hour).update(**{status: Greatest(F(status) - count, 0)})
