"""Parses durations as people write them, and refuses any that could be misread."""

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

# The milliseconds in each unit, by every accepted spelling.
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
_VARIABLE_LENGTH = "uses months or years, whose length varies (use days, or sleep_until)"


class Delay(NamedTuple):
    """Either a length of time or a fixed moment, in microseconds.

    The two are kept apart because only the database's clock can convert one to the other.
    """

    span: int = 0
    moment: int = 0

    def end(self, now: int) -> int:
        """Return the instant at which the delay ends, if it starts at `now`."""
        return max(now + self.span, self.moment)


NO_DELAY = Delay()


def delay_of(value: Duration | datetime | None) -> Delay:
    """Convert a duration or a datetime to a `Delay`. None means no delay."""
    if not isinstance(value, datetime):
        return Delay(span=timeout_span(value) or 0)
    if value.year > datetime.now().year + bounds.DURATION_YEARS:
        raise ConfigError(f"The moment {value} is over {bounds.DURATION_YEARS} years away. Give an earlier one.")
    return Delay(moment=instants.from_datetime(value) if value.year > 1970 else 0)


def parse_duration(value: Duration) -> timedelta:
    """Read a timedelta, a string such as "1h 30m", "PT90M" or "01:30:00", or a number of milliseconds."""
    return _parse(value, milliseconds=True, may_have_elapsed=False)


def fixed_duration(value: Duration) -> timedelta:
    """Parse a duration in a definition or a setting. Negative values and bare numbers other than 0 are refused."""
    return _parse(value, milliseconds=False, may_have_elapsed=False)


def sleep_span(value: Duration) -> int:
    """Return a sleep's length in microseconds. A number is milliseconds, and a negative number or timedelta is 0."""
    return instants.span(_parse(value, milliseconds=True, may_have_elapsed=True))


def timeout_span(value: Duration | None) -> int | None:
    """Return a timeout in microseconds, or None for None.

    A negative number or timedelta is 0. A positive number is refused, because it has no unit.
    """
    return None if value is None else instants.span(_parse(value, milliseconds=False, may_have_elapsed=True))


def _parse(value: object, *, milliseconds: bool, may_have_elapsed: bool) -> timedelta:
    """Parse a duration of any accepted type, or raise ConfigError.

    `milliseconds` allows a positive number without a unit. `may_have_elapsed` turns a negative number or timedelta into
    zero instead of refusing it.
    """
    if isinstance(value, str):
        return _parse_text(value)
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, bool) or not isinstance(value, int | float) or not -inf < value < inf:
        raise _invalid(value, "is not a duration")
    elif value > 0 and not milliseconds:
        raise _invalid(value, "has no unit, and a number could be read as seconds or as milliseconds")
    else:
        seconds = max(-1e18, min(value, 1e18)) / 1000
    if seconds < 0:
        if may_have_elapsed:
            return _ZERO
        raise _invalid(value, "is negative")
    _check_length(value, seconds)
    return value if isinstance(value, timedelta) else timedelta(seconds=seconds)


@lru_cache(maxsize=256)
def _parse_text(value: str) -> timedelta:
    """Parse a string in ISO 8601 form, in clock form, or as numbers with units."""
    text = value.strip()
    if not text:
        raise _invalid(value, "is empty")
    if text.startswith("-"):
        raise _invalid(value, "is negative")
    if len(text) > _LONGEST_TEXT:
        raise _invalid(value, "is not a duration")
    iso = _ISO.fullmatch(text)
    if iso:
        return _parse_iso(value, iso["weeks"] or "0", iso["rest"].upper())
    return _parse_clock(value, text) if ":" in text else _parse_units(value, text)


def _parse_iso(value: str, weeks: str, rest: str) -> timedelta:
    """Parse an ISO 8601 duration, given its number of weeks and the text that follows the weeks."""
    if re.match(r"[^T]*[YM]", rest):
        raise _invalid(value, _VARIABLE_LENGTH)
    # Django 5.2 does not read ISO 8601's weeks.
    duration = _parse_units(value, f"{weeks.replace(',', '.')}w") + _parse_with_django(value, f"P{rest}")
    _check_length(value, duration.total_seconds())
    return duration


def _parse_clock(value: str, text: str) -> timedelta:
    """Parse the forms of Django, Python and PostgreSQL: "1 02:00:00", "1 day, 2:00:00" and "1 day 02:00:00"."""
    duration = _parse_with_django(value, " ".join(text.lower().split()))
    if "-" in text:
        raise _invalid(value, "has a negative part")
    if text.count(":") == 1:
        raise _invalid(
            value,
            "is not a duration: it is ambiguous, and could mean hours and minutes or minutes and seconds "
            '(write all three, as in "01:30:00" or "00:01:30")',
        )
    return duration


def _parse_with_django(value: str, text: str) -> timedelta:
    try:
        duration = dateparse.parse_duration(text)
    except OverflowError:
        duration = timedelta.max
    if duration is None:
        raise _invalid(value, "is not a duration")
    _check_length(value, duration.total_seconds())
    return duration


def _parse_units(value: str, text: str) -> timedelta:
    """Parse numbers with units, such as "1h 30m". `value` is the user's original string, for errors."""
    milliseconds = Fraction()
    position = 0
    seen_units: list[int] = []
    while position < len(text):
        part = _PART.match(text, position)
        if not part:
            raise _invalid(value, _reason_unparsable(text[position:]))
        unit = part["unit"].lower()
        position = part.end()
        # "M" can only mean minutes after a larger unit or just before seconds, as in "1H 30M" and "5M 30S".
        if part["unit"] == "M":
            follows_larger_unit = max(seen_units, default=0) > _UNITS["m"]
            if not (follows_larger_unit or _SECONDS.match(text, position)):
                raise _invalid(value, 'could mean minutes or months (write "m" or "min" for minutes)')
        if unit.startswith(("mo", "mth", "y")):
            raise _invalid(value, _VARIABLE_LENGTH)
        if unit not in _UNITS:
            raise _invalid(value, f"has the unknown unit {reprlib.repr(part['unit'])}")
        if _UNITS[unit] in seen_units:
            raise _invalid(value, "has the same unit twice")
        seen_units.append(_UNITS[unit])
        milliseconds += Fraction(part["number"]) * _UNITS[unit]
    _check_length(value, float(milliseconds / 1000))
    return timedelta(microseconds=round(milliseconds * 1000))


def _reason_unparsable(rest: str) -> str:
    """Return why the rest of a duration string could not be parsed, as a phrase for the error."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", rest):
        return f"has no unit after {rest}"
    if re.match(r"[0-9]+,[0-9]", rest):
        return 'has a comma inside a number (write "1.5h" or "1500ms")'
    return "is not a duration"


def _check_length(value: object, seconds: float) -> None:
    if seconds > _LONGEST.total_seconds():
        raise _invalid(value, f"is over {bounds.DURATION_YEARS} years")


def _invalid(value: object, reason: str) -> ConfigError:
    return ConfigError(
        f"The duration {reprlib.repr(value)} {reason}. "
        'Use a timedelta, or a string such as "500ms", "30s", "15m", "2h", "7 days" or "1h 30m".'
    )
