"""Parses cron expressions and finds the times at which they fire."""

from datetime import UTC, datetime, tzinfo
from itertools import takewhile
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from django.utils import timezone

from django_durable import instants
from django_durable.definition.cron_spellings import plain_fields
from django_durable.errors import ConfigError

_MINUTE = 60 * instants.SECOND
_DAY = 24 * 60 * _MINUTE
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Cron:
    """A cron expression in a time zone. Its methods take and return instants: microseconds since the epoch."""

    def __init__(self, expression: str, zone: str | tzinfo | None) -> None:
        text = " ".join(str(expression).split())
        self.expression = _SHORTHANDS.get(text.lower(), text)
        fields = plain_fields(self.expression)
        try:
            next(CronSim(" ".join(fields), datetime.now(UTC)))
        except (CronSimError, StopIteration) as error:
            raise ConfigError(
                f"The cron expression {expression!r} is not valid: {str(error) or 'it never fires'}. "
                'Give minute, hour, day, month and weekday, as in "0 9 * * 1-5", or "@daily".'
            ) from None
        # Given six fields, cronsim drops an occurrence in an hour that daylight saving skips, and doubles one in a
        # repeated hour. So cronsim gets only the last five fields, and this class adds the seconds.
        self._minute_expression = " ".join(fields[-5:])
        # True if neither the minute field nor the hour field starts with a wildcard.
        self._is_fixed_time = not any(field.startswith("*") for field in fields[-5:-3])
        self._second_offsets = _second_offsets(fields[0] if len(fields) == 6 else "0")
        try:
            self._zone = zone if zone is None or isinstance(zone, tzinfo) else ZoneInfo(zone.strip())
        except (KeyError, ValueError, OSError, AttributeError):
            raise ConfigError(f'{zone!r} is not a time zone. Use a name such as "Europe/Paris".') from None

    def __str__(self) -> str:
        return f"{self.expression} {self.zone}"

    @property
    def zone(self) -> tzinfo:
        return self._zone or timezone.get_default_timezone()

    def after(self, instant: int) -> int:
        """Return the first occurrence after `instant`."""
        minute = self._minute_after(instant - self._second_offsets[-1])
        return next(minute + offset for offset in self._second_offsets if minute + offset > instant)

    def latest(self, instant: int) -> int:
        """Return the last occurrence at or before `instant`."""
        minute = self._latest_minute(instant - self._second_offsets[0])
        return max(minute + offset for offset in self._second_offsets if minute + offset <= instant)

    def _minute_after(self, instant: int) -> int:
        """Return the start of the first matching minute after `instant`."""
        if self._is_fixed_time:
            return next(moment for moment in self._minutes_from(instant, reverse=False) if moment > instant)
        # Try the UTC offset on each side of a clock change: clocks that are about to go back will repeat earlier times.
        return min(self._next_wall_clock_match(instant, instant + offset) for offset in self._utc_offsets_near(instant))

    def _next_wall_clock_match(self, instant: int, since: int) -> int:
        """Return the first moment after `instant` at which the wall clock matches the expression.

        The search starts at `since`, which is a wall-clock time expressed as if it were UTC.
        """
        # cronsim gets no zone here: it steps by whole hours, and so overshoots where clocks change by half an hour.
        for wall_time in map(instants.from_datetime, CronSim(self._minute_expression, instants.to_utc(since))):
            for moment in sorted(wall_time - offset for offset in self._utc_offsets_near(wall_time)):
                if moment > instant and moment + self._utc_offset(moment) == wall_time:
                    return moment
        raise ConfigError(f"The schedule {self} never fires again. Correct its cron expression.")

    def _utc_offsets_near(self, instant: int) -> set[int]:
        """Return the UTC offsets a day before and a day after `instant`, which differ around a clock change."""
        return {self._utc_offset(instant - _DAY), self._utc_offset(instant + _DAY)}

    def _utc_offset(self, instant: int) -> int:
        """Return how many microseconds the wall clock is ahead of UTC at `instant`."""
        return instants.from_datetime(self._local(instant).replace(tzinfo=UTC)) - instant

    def _local(self, instant: int) -> datetime:
        return instants.to_utc(instant).astimezone(self.zone)

    def _latest_minute(self, instant: int) -> int:
        """Return the start of the last matching minute at or before `instant`."""
        # A backward search can miss an occurrence in the repeated hour at the end of daylight saving, so search
        # forwards again from its result.
        moment = next(each for each in self._minutes_from(instant, reverse=True) if each <= instant)
        while (following := self._minute_after(moment)) <= instant:
            moment = following
        return moment

    def _minutes_from(self, instant: int, *, reverse: bool) -> "map[int]":
        """Iterate over the matching minutes that cronsim finds in this time zone, starting from `instant`."""
        return map(instants.from_datetime, CronSim(self._minute_expression, self._local(instant), reverse=reverse))


def _second_offsets(seconds: str) -> list[int]:
    """Return the microseconds into a minute at which the seconds field matches, in ascending order."""
    moments = map(instants.from_datetime, CronSim(f"{seconds} * * * * *", instants.to_utc(-instants.SECOND)))
    return list(takewhile(lambda moment: moment < _MINUTE, moments))
