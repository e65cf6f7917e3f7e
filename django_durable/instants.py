"""Conversions for instants: the engine's times, in whole microseconds since the epoch.

Integers are used because no time zone setting can shift them.
"""

from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.utils import timezone

SECOND = 1_000_000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def span(duration: timedelta) -> int:
    """Return the duration in whole microseconds."""
    return duration // _MICROSECOND


def from_datetime(moment: datetime) -> int:
    """Convert a datetime to an instant. A naive datetime is taken to be in TIME_ZONE."""
    if timezone.is_naive(moment):
        moment = moment.replace(tzinfo=timezone.get_default_timezone())
    return span(moment - _EPOCH)


def to_utc(instant: int) -> datetime:
    return _EPOCH + timedelta(microseconds=instant)


def to_datetime(instant: int) -> datetime:
    """Return a datetime like those of `timezone.now()`: aware, or naive in TIME_ZONE when USE_TZ is off."""
    moment = to_utc(instant)
    return moment if settings.USE_TZ else timezone.make_naive(moment, timezone.get_default_timezone())


def in_words(instant: int) -> str:
    """Format the instant in TIME_ZONE, as in "2030-01-31 09:00:00 CET"."""
    return f"{to_utc(instant).astimezone(timezone.get_default_timezone()):%Y-%m-%d %H:%M:%S %Z}"
