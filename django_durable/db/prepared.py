"""Prepared statements on PostgreSQL, where planning the hot statements costs more than running them."""

from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from psycopg import Cursor

# A connection that lasts for one request would not earn back the cost of preparing.
_WARM_AFTER = 12
# A plan that was made while a table was small must not outlive a bulk insert, which nothing has analyzed yet.
_REPLAN_AFTER = 4000


class _StatementCursor(Cursor[Any]):
    """Kept for one statement: given the very same text again, psycopg reuses its adapters."""

    text = ""

    def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
        text = f"{query} -- {vars(self.connection)['durable_statements'] // _REPLAN_AFTER}"
        if text != self.text:
            self.text = text
        return super().execute(self.text, params, prepare=True)

    def close(self) -> None:
        """Free only the result, which may be a whole history."""
        if self.pgresult:
            self.pgresult.clear()


def prefer_prepared(current: BaseDatabaseWrapper, cursor: CursorWrapper, statement: object) -> None:
    """Make `cursor` prepare `statement`, if that is safe and worth it. Django's wrappers still see each query."""
    raw = current.connection
    state = vars(raw)
    state["durable_statements"] = state.get("durable_statements", 0) + 1
    warm = state["durable_statements"] == _WARM_AFTER and "prepare_threshold" not in current.settings_dict["OPTIONS"]
    # A pooler such as pgbouncer gives a process id of its own, and may send each transaction elsewhere.
    if warm and raw.info.backend_pid == cursor.cursor.execute("SELECT pg_backend_pid()").fetchone()[0]:
        # Allows preparing on request. No other query ever reaches this count.
        raw.prepare_threshold = 2**62
        state["durable_cursors"] = {}
    if (cursors := state.get("durable_cursors")) is not None:
        if statement not in cursors:
            cursors[statement] = _StatementCursor(raw)
        cursor.cursor = cursors[statement]
