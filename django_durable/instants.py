"""The engine's moments are whole microseconds since the epoch, which no time zone setting can shift."""

from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.utils import timezone

SECOND = 1_000_000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def span(duration: timedelta) -> int:
    return duration // _MICROSECOND


def from_datetime(moment: datetime) -> int:
    """A naive datetime is in TIME_ZONE."""
    if timezone.is_naive(moment):
        moment = moment.replace(tzinfo=timezone.get_default_timezone())
    return span(moment - _EPOCH)


def to_utc(instant: int) -> datetime:
    return _EPOCH + timedelta(microseconds=instant)


def to_datetime(instant: int) -> datetime:
    """In the form of `timezone.now()`: aware, or naive in TIME_ZONE when USE_TZ is off."""
    moment = to_utc(instant)
    return moment if settings.USE_TZ else timezone.make_naive(moment, timezone.get_default_timezone())


def in_words(instant: int) -> str:
    return f"{to_utc(instant).astimezone(timezone.get_default_timezone()):%Y-%m-%d %H:%M:%S %Z}"
