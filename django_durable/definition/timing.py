"""When a schedule fires: on a cron expression, or at an interval."""

import reprlib
from datetime import UTC, timedelta, tzinfo
from functools import lru_cache
from typing import Literal, NamedTuple, Self

from django_durable import bounds, instants
from django_durable.definition.cron import Cron
from django_durable.definition.cron_spellings import check_steps
from django_durable.durations import Duration, fixed_duration
from django_durable.errors import ConfigError
from django_durable.names import check_name

Overlap = Literal["allow", "skip"]

# Parsed expressions are cached, because thousands of schedules may share a few of them.
_cached_cron = lru_cache(maxsize=256)(Cron)


class Timing(NamedTuple):
    """A schedule's cron expression or interval, as it is stored. An empty `timezone` means the project's zone."""

    cron: str
    every: timedelta | None
    timezone: str

    @classmethod
    def checked(cls, cron: str | None, every: Duration | None, timezone: str | tzinfo | None) -> Self:
        """Validate a user's arguments and return their `Timing`. Exactly one of `cron` and `every` must be given."""
        if (cron is None) == (every is None):
            raise ConfigError('A schedule needs cron, such as "0 9 * * 1-5", or every, such as "15m", and not both.')
        if every is None:
            expression = " ".join(check_name(cron, "cron expression").split())
            zone = _zone_name(timezone)
            _cached_cron(expression, zone or None)  # Raises ConfigError if either is invalid.
            check_steps(expression)
            return cls(expression, None, zone)
        if timezone is not None:
            raise ConfigError("An interval is the same in every time zone. Drop the timezone, or use cron.")
        interval = fixed_duration(every)
        if interval < timedelta(milliseconds=bounds.INTERVAL_MILLISECONDS):
            raise ConfigError(
                f"The interval {reprlib.repr(every)} is too short. Give {bounds.INTERVAL_MILLISECONDS}ms or more."
            )
        return cls("", interval, "")

    @property
    def parsed_cron(self) -> Cron:
        return _cached_cron(self.cron, self.timezone or None)

    def first(self, now: int) -> int:
        """Return the first occurrence after `now`. An interval is counted from `now`."""
        if self.every:
            return now + instants.span(self.every)
        return self.parsed_cron.after(now)

    def around(self, now: int, due: int) -> tuple[int, int]:
        """Return the latest occurrence and the next one, for a schedule that has been due since `due`."""
        if not self.every:
            return self.parsed_cron.latest(now), self.first(now)
        # Count intervals from the due time and not from now, so that a late worker does not make the schedule drift.
        latest = now - (now - due) % instants.span(self.every)
        return latest, self.first(latest)


def _zone_name(zone: str | tzinfo | None) -> str:
    """Return the name under which a time zone is stored, or "" for None."""
    if zone is None:
        return ""
    name = "UTC" if zone is UTC else getattr(zone, "key", zone)
    if not isinstance(name, str) or not name.strip():
        raise ConfigError(f'{zone!r} is not the name of a time zone. Use one such as "Europe/Paris", or a ZoneInfo.')
    return check_name(name.strip(), "time zone")


def check_overlap(value: object) -> str:
    """Return the `overlap` option as a plain str. Raise ConfigError unless it is "allow" or "skip"."""
    if value not in ("allow", "skip"):
        raise ConfigError(f'overlap={reprlib.repr(value)} is not known. Use "allow" or "skip".')
    return str.__str__(value)
