"""Text for a terminal: tables, times, and users' strings made harmless."""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from django_durable import instants
from django_durable.describe.wording import relative
from django_durable.errors import clipped


def inert(line: str) -> str:
    """Users' text must not move the terminal's cursor, or start a line of its own."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def table(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """Aligned lines under a heading. A column that is empty in every row is left out."""
    used = [column for column in rows[0] if any(row[column] for row in rows)] if rows else []
    cells = [[column.upper() for column in used], *([inert(str(row[each] or "")) for each in used] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(_padded, line, widths)).rstrip() for line in cells if rows]


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def _padded(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


def brief(value: Any, length: int = 200) -> str:
    return "" if value is None else clipped(json.dumps(value, ensure_ascii=False), length)


def when(moment: datetime | None, now: int) -> str:
    return "" if moment is None else f"{instants.in_words(instants.from_datetime(moment))} ({relative(moment, now)})"
