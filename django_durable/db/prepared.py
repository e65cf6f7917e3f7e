"""Prepared statements on PostgreSQL, where planning the hot statements costs more than running them."""

import re
import time
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable.db import drivers

# A connection that lasts for one request would not earn back the cost of preparing.
_WARM_AFTER = 12
# A plan that was made while a table was small must not outlive a bulk insert, which nothing has analyzed yet.
_REPLAN_AFTER = 4000
# A statement that takes this many seconds may be reading all of that. It is planned again, but not too often.
_SLOW = 0.02
_REPLAN_PAUSE = 5


@dataclass
class _Usage:
    count: int = 0
    prepares: bool = False
    planned_at: float = 0
    # One for each statement: given the very same text again, a cursor reuses its adapters.
    cursors: dict[str, Any] = field(default_factory=dict)


def cursor_for(current: BaseDatabaseWrapper, text: str) -> Any:
    """psycopg's own cursor, which prepares what it runs, or None where that is not safe or not worth it."""
    raw = current.connection
    if not drivers.is_psycopg3(raw) or raw.closed:
        return None
    usage: _Usage = vars(raw).get("durable_usage") or vars(raw).setdefault("durable_usage", _Usage())
    usage.count += 1
    if usage.count == _WARM_AFTER and _is_ours_to_decide(current) and drivers.is_direct(raw):
        # Django's own cursors bind on the client, and so never prepare, whatever this says.
        raw.prepare_threshold, usage.prepares = 0, True
    if not usage.prepares:
        return None
    if usage.count % _REPLAN_AFTER == 0:
        drivers.run(raw, "DISCARD PLANS")
    if text not in usage.cursors:
        usage.cursors[text] = _cursor_class(current.Database)(raw)  # type: ignore[attr-defined]
    return usage.cursors[text]


@cache
def _cursor_class(psycopg: Any) -> Any:
    """psycopg looks for the placeholders of a long statement, such as the claim, at every call."""
    if not hasattr(psycopg, "RawCursor"):
        return psycopg.Cursor

    def execute(self: Any, text: str, parameters: dict[str, Any]) -> Any:
        numbered, names = _numbered(text)
        return psycopg.RawCursor.execute(self, numbered, [parameters[name] for name in names])

    return type("Cursor", (psycopg.RawCursor,), {"execute": execute})


@lru_cache(256)
def _numbered(text: str) -> tuple[bytes, list[str]]:
    names = list(dict.fromkeys(re.findall(r"%\((\w+)\)s", text)))
    return (text % {name: f"${number}" for number, name in enumerate(names, 1)}).encode(), names


def note_duration(current: BaseDatabaseWrapper, began: float) -> None:
    """Of a prepared statement, given when it began on the monotonic clock."""
    if (now := time.monotonic()) - began > _SLOW:
        usage: _Usage = vars(current.connection)["durable_usage"]
        if now - usage.planned_at > _REPLAN_PAUSE:
            usage.planned_at = now
            drivers.run(current.connection, "DISCARD PLANS")


def _is_ours_to_decide(current: BaseDatabaseWrapper) -> bool:
    return not {"prepare_threshold", "server_side_binding", "cursor_factory"} & current.settings_dict["OPTIONS"].keys()
