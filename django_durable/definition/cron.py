"""When a cron expression fires."""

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
        # Given six fields, cronsim drops a job in a skipped hour and doubles one in a repeated hour.
        # So it finds the minutes from five, and the seconds are added here.
        self._minutes = " ".join(fields[-5:])
        self._is_fixed_time = not any(field.startswith("*") for field in fields[-5:-3])
        self._offsets = _offsets(fields[0] if len(fields) == 6 else "0")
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
        minute = self._minute_after(instant - self._offsets[-1])
        return next(minute + offset for offset in self._offsets if minute + offset > instant)

    def latest(self, instant: int) -> int:
        """The last occurrence at or before `instant`."""
        minute = self._latest_minute(instant - self._offsets[0])
        return max(minute + offset for offset in self._offsets if minute + offset <= instant)

    def _minute_after(self, instant: int) -> int:
        if self._is_fixed_time:
            return next(moment for moment in self._from(instant, reverse=False) if moment > instant)
        # From each side of a change: clocks that are about to go back will show earlier times again.
        return min(self._shown_after(instant, instant + lead) for lead in self._leads_near(instant))

    def _shown_after(self, instant: int, since: int) -> int:
        """When the wall clock next shows a time that matches, trying its readings from `since` on."""
        # cronsim gets no zone here: it steps by whole hours, and so overshoots where clocks change by half of one.
        for reading in map(instants.from_datetime, CronSim(self._minutes, instants.to_utc(since))):
            for moment in sorted(reading - lead for lead in self._leads_near(reading)):
                if moment > instant and moment + self._lead(moment) == reading:
                    return moment
        raise ConfigError(f"The schedule {self} never fires again. Correct its cron expression.")

    def _leads_near(self, instant: int) -> set[int]:
        return {self._lead(instant - _DAY), self._lead(instant + _DAY)}

    def _lead(self, instant: int) -> int:
        """How far the wall clock is ahead of UTC."""
        return instants.from_datetime(self._local(instant).replace(tzinfo=UTC)) - instant

    def _local(self, instant: int) -> datetime:
        return instants.to_utc(instant).astimezone(self.zone)

    def _latest_minute(self, instant: int) -> int:
        # Read backwards, the repeated hour at the end of daylight saving can hide an occurrence.
        moment = next(each for each in self._from(instant, reverse=True) if each <= instant)
        while (following := self._minute_after(moment)) <= instant:
            moment = following
        return moment

    def _from(self, instant: int, *, reverse: bool) -> "map[int]":
        return map(instants.from_datetime, CronSim(self._minutes, self._local(instant), reverse=reverse))


def _offsets(seconds: str) -> list[int]:
    """How far into a minute each occurrence lies, in order."""
    moments = map(instants.from_datetime, CronSim(f"{seconds} * * * * *", instants.to_utc(-instants.SECOND)))
    return list(takewhile(lambda moment: moment < _MINUTE, moments))
