"""Prepared statements on PostgreSQL, where planning the hot statements costs more than running them."""

from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from psycopg import Cursor

# A connection that lasts for one request would not earn back the cost of preparing.
_WARM_AFTER = 12
# A plan that was made while a table was small must not outlive a bulk insert, which nothing has analyzed yet.
_REPLAN_AFTER = 4000


class _PreparingCursor(Cursor[Any]):
    def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
        era = vars(self.connection)["durable_statements"] // _REPLAN_AFTER
        return super().execute(f"{query} -- {era}", params, prepare=True)


def prefer_prepared(current: BaseDatabaseWrapper, cursor: CursorWrapper) -> None:
    """Make `cursor` prepare what it runs, if that is safe and worth it. Django's wrappers still see each query."""
    raw = current.connection
    state = vars(raw)
    state["durable_statements"] = state.get("durable_statements", 0) + 1
    if state["durable_statements"] == _WARM_AFTER and "prepare_threshold" not in current.settings_dict["OPTIONS"]:
        # A pooler such as pgbouncer gives a process id of its own, and may send each transaction elsewhere.
        state["durable_prepares"] = (
            raw.info.backend_pid == cursor.cursor.execute("SELECT pg_backend_pid()").fetchone()[0]
        )
        if state["durable_prepares"]:
            # Allows preparing on request. No other query ever reaches this count.
            raw.prepare_threshold = 2**62
    if state.get("durable_prepares"):
        cursor.cursor = _PreparingCursor(raw)
