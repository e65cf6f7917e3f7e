"""When a schedule fires: on a cron expression, or at an interval."""

import reprlib
from datetime import UTC, timedelta, tzinfo
from functools import lru_cache
from typing import Literal, NamedTuple, Self

from django_durable import bounds, instants
from django_durable.definition.cron import Cron
from django_durable.durations import Duration, fixed_duration
from django_durable.errors import ConfigError
from django_durable.names import check_name

Overlap = Literal["allow", "skip"]

# Thousands of schedules share a few expressions.
_cron = lru_cache(maxsize=256)(Cron)


class Timing(NamedTuple):
    """In the form in which it is stored. An empty zone is the project's."""

    cron: str
    every: timedelta | None
    timezone: str

    @classmethod
    def checked(cls, cron: str | None, every: Duration | None, timezone: str | tzinfo | None) -> Self:
        if (cron is None) == (every is None):
            raise ConfigError('A schedule needs cron, such as "0 9 * * 1-5", or every, such as "15m", and not both.')
        if every is None:
            expression, zone = " ".join(check_name(cron, "cron expression").split()), _zone_name(timezone)
            _cron(expression, zone or None)
            return cls(expression, None, zone)
        if timezone is not None:
            raise ConfigError("An interval is the same in every time zone. Drop the timezone, or use cron.")
        if (interval := fixed_duration(every)) < timedelta(milliseconds=bounds.INTERVAL_MILLISECONDS):
            raise ConfigError(
                f"The interval {reprlib.repr(every)} is too short. Give {bounds.INTERVAL_MILLISECONDS}ms or more."
            )
        return cls("", interval, "")

    def first(self, now: int) -> int:
        return now + instants.span(self.every) if self.every else _cron(self.cron, self.timezone or None).after(now)

    def around(self, now: int, due: int) -> tuple[int, int]:
        """The latest occurrence and the next, of a schedule that has been due since `due`."""
        if not self.every:
            return _cron(self.cron, self.timezone or None).latest(now), self.first(now)
        # Counted from the occurrence, so that a worker's lateness does not add up.
        latest = now - (now - due) % instants.span(self.every)
        return latest, self.first(latest)


def _zone_name(zone: str | tzinfo | None) -> str:
    if zone is None:
        return ""
    name = "UTC" if zone is UTC else getattr(zone, "key", zone)
    if not isinstance(name, str) or not name.strip():
        raise ConfigError(f'{zone!r} is not the name of a time zone. Use one such as "Europe/Paris", or a ZoneInfo.')
    return check_name(name.strip(), "time zone")


def check_overlap(value: object) -> str:
    if value not in ("allow", "skip"):
        raise ConfigError(f'overlap={reprlib.repr(value)} is not known. Use "allow" or "skip".')
    return str.__str__(value)
