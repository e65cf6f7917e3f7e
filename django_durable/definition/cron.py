"""When a cron expression fires."""

from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from django.utils import timezone

from django_durable import instants
from django_durable.errors import ConfigError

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
        try:
            next(CronSim(self.expression, datetime.now(UTC)))
        except (CronSimError, StopIteration) as error:
            raise ConfigError(
                f"The cron expression {expression!r} is not valid: {str(error) or 'it never fires'}. "
                'Give minute, hour, day, month and weekday, as in "0 9 * * 1-5", or "@daily".'
            ) from None
        try:
            self._zone = zone if zone is None or isinstance(zone, tzinfo) else ZoneInfo(zone.strip())
        except (KeyError, ValueError, OSError, AttributeError):
            raise ConfigError(f'{zone!r} is not a time zone. Use a name such as "Europe/Paris".') from None

    def __str__(self) -> str:
        return f"{self.expression} {self._zone or timezone.get_default_timezone()}"

    def after(self, instant: int) -> int:
        return next(moment for moment in self._from(instant, reverse=False) if moment > instant)

    def latest(self, instant: int) -> int:
        """The last occurrence at or before `instant`."""
        # Read backwards, the repeated hour at the end of daylight saving can hide an occurrence.
        moment = next(each for each in self._from(instant, reverse=True) if each <= instant)
        while (following := self.after(moment)) <= instant:
            moment = following
        return moment

    def _from(self, instant: int, *, reverse: bool) -> "map[int]":
        local = instants.to_utc(instant).astimezone(self._zone or timezone.get_default_timezone())
        return map(instants.from_datetime, CronSim(self.expression, local, reverse=reverse))
