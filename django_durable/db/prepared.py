"""Prepared statements on PostgreSQL, where planning the hot statements costs more than running them."""

import re
import time
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable.db import drivers

# Start preparing after this many statements. A connection that lasts for one request would not earn back the cost.
_PREPARE_AFTER = 12
# Discard plans after this many statements. A plan that was made while a table was small must not outlive a bulk insert,
# which nothing has analyzed yet.
_REPLAN_AFTER = 4000
# A statement that takes this long may be scanning such a table. Plans are then discarded too, but at most once in
# _REPLAN_PAUSE seconds.
_SLOW_SECONDS = 0.02
_REPLAN_PAUSE = 5


@dataclass
class _Usage:
    """One connection's statement count and prepared cursors. It is stored on the driver's connection."""

    count: int = 0
    prepares: bool = False
    planned_at: float = 0
    # One cursor for each statement, because a cursor reuses its adapters when it is given the same text again.
    cursors: dict[str, Any] = field(default_factory=dict)


def cursor_for(wrapper: BaseDatabaseWrapper, text: str) -> Any:
    """Return a psycopg cursor that prepares this statement, or None if preparing is unsafe or not worth it."""
    raw = wrapper.connection
    if not drivers.is_psycopg3(raw) or raw.closed:
        return None
    usage: _Usage = vars(raw).get("durable_usage") or vars(raw).setdefault("durable_usage", _Usage())
    usage.count += 1
    if usage.count == _PREPARE_AFTER and _uses_default_cursor_options(wrapper) and drivers.is_direct(raw):
        # This does not affect Django's own cursors, which bind on the client and so never prepare.
        raw.prepare_threshold = 0
        usage.prepares = True
    if not usage.prepares:
        return None
    if usage.count % _REPLAN_AFTER == 0:
        drivers.run(raw, "DISCARD PLANS")
    if text not in usage.cursors:
        usage.cursors[text] = _cursor_class(wrapper.Database)(raw)  # type: ignore[attr-defined]
    return usage.cursors[text]


@cache
def _cursor_class(psycopg: Any) -> Any:
    """Return a cursor class that parses each statement's placeholders only once, if psycopg has RawCursor.

    psycopg's ordinary cursor parses a long statement, such as the claim, again at every call.
    """
    if not hasattr(psycopg, "RawCursor"):
        return psycopg.Cursor

    def execute(self: Any, text: str, parameters: dict[str, Any]) -> Any:
        numbered, names = _with_numbered_placeholders(text)
        return psycopg.RawCursor.execute(self, numbered, [parameters[name] for name in names])

    return type("Cursor", (psycopg.RawCursor,), {"execute": execute})


@lru_cache(256)
def _with_numbered_placeholders(text: str) -> tuple[bytes, list[str]]:
    """Return the statement with $1, $2, ... in place of its named placeholders, and the names in that order."""
    names = list(dict.fromkeys(re.findall(r"%\((\w+)\)s", text)))
    return (text % {name: f"${number}" for number, name in enumerate(names, 1)}).encode(), names


def note_duration(wrapper: BaseDatabaseWrapper, began: float) -> None:
    """Discard the connection's plans if a prepared statement was slow. `began` is its start on the monotonic clock."""
    now = time.monotonic()
    if now - began > _SLOW_SECONDS:
        usage: _Usage = vars(wrapper.connection)["durable_usage"]
        if now - usage.planned_at > _REPLAN_PAUSE:
            usage.planned_at = now
            drivers.run(wrapper.connection, "DISCARD PLANS")


def _uses_default_cursor_options(wrapper: BaseDatabaseWrapper) -> bool:
    """Return whether the project has left preparing, binding and the cursor class at their defaults."""
    return not {"prepare_threshold", "server_side_binding", "cursor_factory"} & wrapper.settings_dict["OPTIONS"].keys()
