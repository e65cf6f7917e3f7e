"""Sleeps. A sleep is a checkpoint whose wake time is fixed when the run first reaches it."""

from collections.abc import Callable
from datetime import datetime

from django_durable import instants
from django_durable.durations import sleep_span
from django_durable.engine.history import NEW, Entry
from django_durable.engine.passes import Pass
from django_durable.errors import ConfigError
from django_durable.runs.checkpoint_model import LOOP_TIMER

# A smaller timestamp is taken to be in seconds by mistake. In milliseconds this is 1973; in seconds, the year 5138.
_SECONDS_BELOW = 10**11
_LAST_YEAR = 5000


def sleep(current: Pass, name: str, span: int) -> Entry:
    """Sleep for `span` microseconds, and return the checkpoint."""
    entry = current.advance("sleep", name)
    if entry.status != "completed":

        def interval() -> tuple[int, int]:
            now = current.now_or_later()
            return now, now + span

        _sleep(current, entry, interval)
    return entry


def loop_timer(current: Pass, seconds: float) -> None:
    """Sleep for a timer of an async workflow's event loop. retry() restarts a timeout that failed the run."""
    current.note_source(TimeoutError(), sleep(current.check_call(), LOOP_TIMER, sleep_span(seconds * 1000)))


def sleep_until(current: Pass, name: str, moment: int) -> None:
    """Sleep until `moment`, in epoch microseconds."""
    entry = current.advance("sleep", name)
    if entry.status != "completed":
        _sleep(current, entry, lambda: (current.now(), moment))


def _sleep(current: Pass, entry: Entry, interval: Callable[[], tuple[int, int]]) -> None:
    """Record the sleep if it is new, wait until it is due, and complete it. `interval` returns (now, wake time)."""
    if entry.status == NEW:
        now, entry.wake_at = interval()
        # Among branches, even a sleep that is already over pauses, so that signals sent before its wake time come
        # first.
        is_over = entry.wake_at <= now and not current.mode.in_branches
        if not is_over:
            current.record(entry, "sleeping")
    else:
        is_over = current.mode.is_due(entry)
    if not is_over:
        current.mode.pause(entry, "sleeps")
    current.complete(entry)
    current.mode.deliver(entry)


def moment_of(when: object) -> int:
    """Convert a datetime or epoch milliseconds to epoch microseconds. Raise ConfigError for an implausible value."""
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
