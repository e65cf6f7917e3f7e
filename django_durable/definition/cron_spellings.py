"""Spellings of months and weekdays that people write and cronsim refuses: whole names, and ranges that wrap round."""

import re

_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_WEEKDAYS = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY"
_RANGE = re.compile(r"(?P<start>[0-9]{1,2})-(?P<end>[0-9]{1,2})(?:/(?P<step>0?[1-9][0-9]?))?")


def plain_fields(expression: str) -> list[str]:
    fields = expression.upper().split()
    if len(fields) >= 5:
        # Sunday is both 0 and 7.
        fields[-2:] = _plain(fields[-2], _MONTHS, first=1, last=12), _plain(fields[-1], _WEEKDAYS, first=0, last=7)
    return fields


def _plain(field: str, names: str, *, first: int, last: int) -> str:
    cycle = dict(enumerate(names.split(), first))
    for number, name in cycle.items():
        field = re.sub(rf"\b({name}|{name[:3]})\b", str(number), field)
    return ",".join(_listed(term, list(cycle), last) for term in field.split(","))


def _listed(term: str, cycle: list[int], last: int) -> str:
    """A range that wraps round, as the list of its members."""
    found = _RANGE.fullmatch(term)
    if not found or not cycle[0] <= (end := int(found["end"])) < (start := int(found["start"])) <= last:
        return term
    members = [each for each in cycle if each >= start] + [each for each in cycle if each <= end]
    return ",".join(map(str, members[:: int(found["step"] or 1)]))
