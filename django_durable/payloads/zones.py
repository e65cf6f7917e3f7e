"""Stores time zones in the type notes, because ISO 8601 text keeps only the UTC offset."""

from datetime import UTC, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from pydantic_core import TzInfo

_MICROSECOND = timedelta(microseconds=1)


def is_storable(zone: tzinfo | None) -> bool:
    """Return whether the zone is None, a fixed offset, or a ZoneInfo that has a name."""
    return zone is None or isinstance(zone, timezone | TzInfo) or bool(isinstance(zone, ZoneInfo) and zone.key)


def to_note(zone: tzinfo | None) -> str | int | None:
    """Return the zone's name, its fixed offset in microseconds, or None if there is no zone."""
    if isinstance(zone, ZoneInfo):
        return zone.key
    offset = None if zone is None else zone.utcoffset(None)
    return None if offset is None else offset // _MICROSECOND


def from_note(note: Any) -> tzinfo | None:
    """Return the zone that `to_note` recorded."""
    if isinstance(note, str):
        return ZoneInfo(note)
    if note is None:
        return None
    return timezone(note * _MICROSECOND) if note else UTC
