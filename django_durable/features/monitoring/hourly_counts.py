"""Counting the endings of each hour after the fact, so that the Overview need not read them."""

from django.db.models import F, Max

from django_durable import bounds, instants
from django_durable.db import locking
from django_durable.features.monitoring import statements
from django_durable.features.monitoring.models import HourlyCount
from django_durable.features.monitoring.statements import HOUR

HOURS = 24
# An ending is committed a little after the time that it bears. Counted any sooner, it could be missed.
_SETTLING = 5 * instants.SECOND
# About this many are counted at once, since the thread that counts also commits.
_AT_ONCE = 20_000


def first_hour(now: int) -> int:
    return now // HOUR - HOURS + 1


def advance(now: int) -> bool:
    """Count on, if the Overview would otherwise have many runs to read. Returns whether there may be more to do."""
    counted = HourlyCount.objects.aggregate(until=Max("counted_until"))["until"] or 0
    since, until = max(counted, first_hour(now) * HOUR - 1), now - _SETTLING

    def nth(skip: int) -> int | None:
        return next((row[0] for row in statements.nth_ending(since=since, until=until, skip=skip)), None)

    if nth(bounds.CHARTED // 4) is None or (first := nth(0)) is None:
        return False
    hour = first // HOUR
    end = min(nth(_AT_ONCE) or until, (hour + 1) * HOUR - 1)
    counts = {status: F(status) + n for _, status, n in statements.endings(since=since, until=end, limit=2**62)}
    with locking.engine_transaction():
        HourlyCount.objects.bulk_create([HourlyCount(hour=hour)], ignore_conflicts=True)
        # Of workers that counted the same runs at once, only the first adds them.
        HourlyCount.objects.filter(hour=hour, counted_until__lte=since).update(counted_until=end, **counts)
        HourlyCount.objects.filter(hour__lt=first_hour(now)).delete()
    return end < until
