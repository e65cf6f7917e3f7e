"""Time zones as notes, since ISO 8601 has only the offset of the moment."""

from datetime import UTC, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from pydantic_core import TzInfo

_MICROSECOND = timedelta(microseconds=1)


def is_storable(zone: tzinfo | None) -> bool:
    return zone is None or isinstance(zone, timezone | TzInfo) or bool(isinstance(zone, ZoneInfo) and zone.key)


def to_note(zone: tzinfo | None) -> str | int | None:
    """Return the zone's name, or its fixed offset in microseconds."""
    if isinstance(zone, ZoneInfo):
        return zone.key
    offset = None if zone is None else zone.utcoffset(None)
    return None if offset is None else offset // _MICROSECOND


def from_note(note: Any) -> tzinfo | None:
    if isinstance(note, str):
        return ZoneInfo(note)
    if note is None:
        return None
    return timezone(note * _MICROSECOND) if note else UTC
