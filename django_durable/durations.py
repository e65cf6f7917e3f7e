"""Durations as people write them. What could be misread is refused."""

import re
import reprlib
from datetime import datetime, timedelta
from fractions import Fraction
from functools import lru_cache
from math import inf
from typing import NamedTuple

from django.utils import dateparse

from django_durable import bounds, instants
from django_durable.errors import ConfigError

Duration = timedelta | str | float

_UNITS = {
    name: milliseconds
    for milliseconds, names in {
        1: "ms msec msecs millisecond milliseconds",
        1_000: "s sec secs second seconds",
        60_000: "m min mins minute minutes",
        3_600_000: "h hr hrs hour hours",
        86_400_000: "d day days",
        604_800_000: "w wk wks week weeks",
    }.items()
    for name in names.split()
}
_PART = re.compile(r"(?P<number>[0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*(?P<unit>[A-Za-z]+)\s*(?:,\s*)?(?:(?i:and)\s+)?")
_SECONDS = re.compile(r"(?i)[0-9.]+\s*s")
_ISO = re.compile(r"(?i)\+?P(?:(?P<weeks>[0-9]+(?:[.,][0-9]+)?)W|(?=T?[0-9]))(?P<rest>.*)")
_LONGEST = timedelta(days=365.25 * bounds.DURATION_YEARS)
_LONGEST_TEXT = 200
_ZERO = timedelta()
_VARIES = "uses months or years, whose length varies (use days, or sleep_until)"


class Delay(NamedTuple):
    """A length of time or else a moment, since only the database's clock can turn one into the other."""

    span: int = 0
    moment: int = 0

    def end(self, now: int) -> int:
        return max(now + self.span, self.moment)


NO_DELAY = Delay()


def delay_of(value: Duration | datetime | None) -> Delay:
    if not isinstance(value, datetime):
        return Delay(span=timeout_span(value) or 0)
    if value.year > datetime.now().year + bounds.DURATION_YEARS:
        raise ConfigError(f"The moment {value} is over {bounds.DURATION_YEARS} years away. Give an earlier one.")
    return Delay(moment=instants.from_datetime(value) if value.year > 1970 else 0)


def parse_duration(value: Duration) -> timedelta:
    """Read a timedelta, a string such as "1h 30m", "PT90M" or "01:30:00", or a number of milliseconds."""
    return _parse(value, milliseconds=True, may_have_elapsed=False)


def fixed_duration(value: Duration) -> timedelta:
    """A duration in a definition or a setting."""
    return _parse(value, milliseconds=False, may_have_elapsed=False)


def sleep_span(value: Duration) -> int:
    return instants.span(_parse(value, milliseconds=True, may_have_elapsed=True))


def timeout_span(value: Duration | None) -> int | None:
    return None if value is None else instants.span(_parse(value, milliseconds=False, may_have_elapsed=True))


def _parse(value: object, *, milliseconds: bool, may_have_elapsed: bool) -> timedelta:
    if isinstance(value, str):
        return _parse_text(value)
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, bool) or not isinstance(value, int | float) or not -inf < value < inf:
        raise _refuse(value, "is not a duration")
    elif value > 0 and not milliseconds:
        raise _refuse(value, "has no unit, and a number could be read as seconds or as milliseconds")
    else:
        seconds = max(-1e18, min(value, 1e18)) / 1000
    if seconds < 0:
        if may_have_elapsed:
            return _ZERO
        raise _refuse(value, "is negative")
    _check_length(value, seconds)
    return value if isinstance(value, timedelta) else timedelta(seconds=seconds)


@lru_cache(maxsize=256)
def _parse_text(value: str) -> timedelta:
    text = value.strip()
    if not text:
        raise _refuse(value, "is empty")
    if text.startswith("-"):
        raise _refuse(value, "is negative")
    if len(text) > _LONGEST_TEXT:
        raise _refuse(value, "is not a duration")
    if iso := _ISO.fullmatch(text):
        return _parse_iso(value, iso["weeks"] or "0", iso["rest"].upper())
    return _parse_clock(value, text) if ":" in text else _parse_units(value, text)


def _parse_iso(value: str, weeks: str, rest: str) -> timedelta:
    if re.match(r"[^T]*[YM]", rest):
        raise _refuse(value, _VARIES)
    # Django 5.2 does not read ISO 8601's weeks.
    duration = _parse_units(value, f"{weeks.replace(',', '.')}w") + _parse_as_django(value, f"P{rest}")
    _check_length(value, duration.total_seconds())
    return duration


def _parse_clock(value: str, text: str) -> timedelta:
    """Django's, Python's and PostgreSQL's own forms: "1 02:00:00", "1 day, 2:00:00" and "1 day 02:00:00"."""
    duration = _parse_as_django(value, " ".join(text.lower().split()))
    if "-" in text:
        raise _refuse(value, "has a negative part")
    if text.count(":") == 1:
        raise _refuse(
            value,
            "is not a duration: it is ambiguous, and could mean hours and minutes or minutes and seconds "
            '(write all three, as in "01:30:00" or "00:01:30")',
        )
    return duration


def _parse_as_django(value: str, text: str) -> timedelta:
    try:
        duration = dateparse.parse_duration(text)
    except OverflowError:
        duration = timedelta.max
    if duration is None:
        raise _refuse(value, "is not a duration")
    _check_length(value, duration.total_seconds())
    return duration


def _parse_units(value: str, text: str) -> timedelta:
    milliseconds, at = Fraction(), 0
    seen: list[int] = []
    while at < len(text):
        part = _PART.match(text, at)
        if not part:
            raise _refuse(value, _why_not(text[at:]))
        unit, at = part["unit"].lower(), part.end()
        # After a larger unit or just before seconds, as in "1H 30M" and "5M 30S", it can only be minutes.
        if part["unit"] == "M" and not (max(seen, default=0) > _UNITS["m"] or _SECONDS.match(text, at)):
            raise _refuse(value, 'could mean minutes or months (write "m" or "min" for minutes)')
        if unit.startswith(("mo", "mth", "y")):
            raise _refuse(value, _VARIES)
        if unit not in _UNITS:
            raise _refuse(value, f"has the unknown unit {reprlib.repr(part['unit'])}")
        if _UNITS[unit] in seen:
            raise _refuse(value, "has the same unit twice")
        seen.append(_UNITS[unit])
        milliseconds += Fraction(part["number"]) * _UNITS[unit]
    _check_length(value, float(milliseconds / 1000))
    return timedelta(microseconds=round(milliseconds * 1000))


def _why_not(rest: str) -> str:
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", rest):
        return f"has no unit after {rest}"
    if re.match(r"[0-9]+,[0-9]", rest):
        return 'has a comma inside a number (write "1.5h" or "1500ms")'
    return "is not a duration"


def _check_length(value: object, seconds: float) -> None:
    if seconds > _LONGEST.total_seconds():
        raise _refuse(value, f"is over {bounds.DURATION_YEARS} years")


def _refuse(value: object, reason: str) -> ConfigError:
    return ConfigError(
        f"The duration {reprlib.repr(value)} {reason}. "
        'Use a timedelta, or a string such as "500ms", "30s", "15m", "2h", "7 days" or "1h 30m".'
    )
