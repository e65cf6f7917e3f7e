"""Sleep: a checkpoint whose wake time is fixed once."""

from datetime import datetime

from django_durable import instants
from django_durable.errors import ConfigError
from django_durable.replay import outcomes
from django_durable.replay.history import NEW, Entry
from django_durable.replay.passes import Pass

# In milliseconds this is 1973; in seconds, the year 5138.
_SECONDS_BELOW = 10**11
_LAST_YEAR = 5000


def sleep(current: Pass, name: str, span: int) -> None:
    entry = current.advance("sleep", name)
    if entry.status == NEW:
        now = current.now_or_later()
        _begin(current, entry, now + span, now)
    elif entry.status == "sleeping":
        _resume(current, entry)


def sleep_until(current: Pass, name: str, moment: int) -> None:
    entry = current.advance("sleep", name)
    if entry.status == NEW:
        _begin(current, entry, moment, current.now())
    elif entry.status == "sleeping":
        _resume(current, entry)


def _begin(current: Pass, entry: Entry, moment: int, now: int) -> None:
    entry.wake_at = moment
    if moment <= now:
        current.complete(entry)
    else:
        current.record(entry, "sleeping")
        current.stop(outcomes.suspended("sleeps", moment))


def _resume(current: Pass, entry: Entry) -> None:
    if entry.wake_at and not current.has_come(entry.wake_at):
        current.stop(outcomes.suspended("sleeps", entry.wake_at))
    current.complete(entry)


def moment_of(when: object) -> int:
    if isinstance(when, datetime):
        if when.year > _LAST_YEAR:
            raise ConfigError(f"sleep_until({when!r}) would never end. To wait for ever, wait for a signal.")
        return max(instants.from_datetime(when), 0)
    if isinstance(when, int | float) and not isinstance(when, bool):
        if when == 0 or _SECONDS_BELOW <= when < _SECONDS_BELOW * 1000:
            return round(when * 1000)
        if 0 < when < _SECONDS_BELOW:
            raise ConfigError(f"sleep_until({when!r}) looks like epoch seconds. Pass milliseconds, or a datetime.")
    raise ConfigError(f"sleep_until({when!r}) is not a moment. Pass a datetime, or epoch milliseconds.")
