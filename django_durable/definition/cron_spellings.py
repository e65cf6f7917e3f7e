"""Rewrites cron spellings that cronsim refuses: full month and weekday names, and ranges that wrap around."""

import re

from django_durable.errors import ConfigError

_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_WEEKDAYS = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY"
# From the last field to the first.
_LENGTHS = (("weekdays", 7), ("months", 12), ("days", 31), ("hours", 24), ("minutes", 60), ("seconds", 60))
_RANGE = re.compile(r"(?P<start>[0-9]{1,2})-(?P<end>[0-9]{1,2})(?:/(?P<step>0?[1-9][0-9]?))?")


def plain_fields(expression: str) -> list[str]:
    """Split a cron expression into fields, with the month and the weekday in a form that cronsim accepts."""
    fields = expression.upper().split()
    if len(fields) >= 5:
        fields[-2] = _normalize_field(fields[-2], _MONTHS, first=1, last=12)
        # Sunday is both 0 and 7.
        fields[-1] = _normalize_field(fields[-1], _WEEKDAYS, first=0, last=7)
    return fields


def check_steps(expression: str) -> None:
    """Raise ConfigError for a step that is longer than its field, as in "*/90" minutes. Cron would ignore it."""
    for field, (unit, length) in zip(reversed(expression.split()), _LENGTHS, strict=False):
        for step in re.findall("/([0-9]+)", field):
            if int(step) > length:
                raise ConfigError(
                    f"The cron expression {expression!r} steps by {step} {unit}, but that field starts again after "
                    f'{length}. For an interval, call schedule() with every=, such as "90m".'
                )


def _normalize_field(field: str, names: str, *, first: int, last: int) -> str:
    """Replace the names in a field with numbers, counted from `first`, and expand ranges that wrap around."""
    cycle = dict(enumerate(names.split(), first))
    for number, name in cycle.items():
        field = re.sub(rf"\b({name}|{name[:3]})\b", str(number), field)
    return ",".join(_expand_wrapping_range(term, list(cycle), last) for term in field.split(","))


def _expand_wrapping_range(term: str, cycle: list[int], last: int) -> str:
    """Expand a range that wraps around, such as months "11-2", to "11,12,1,2". Return any other term unchanged."""
    match = _RANGE.fullmatch(term)
    if not match:
        return term
    start = int(match["start"])
    end = int(match["end"])
    wraps_around = cycle[0] <= end < start <= last
    if not wraps_around:
        return term
    members = [each for each in cycle if each >= start] + [each for each in cycle if each <= end]
    return ",".join(map(str, members[:: int(match["step"] or 1)]))
