"""Runs one statement's text on either database. The few phrases that differ are written here."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.utils.functional import cached_property

from django_durable.db import clock, prepared
from django_durable.db.connections import connection, transaction

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def unindexed(column: str) -> str:
    """Keeps the planner from searching by this text column, where the query's other condition finds far fewer rows."""
    return f"{column} || ''"


@dataclass(frozen=True)
class Dialect:
    postgres: bool

    @property
    def now(self) -> str:
        return clock.POSTGRES_NOW if self.postgres else clock.SQLITE_NOW

    def lock(self, table: str, *, skip: bool) -> str:
        """NO KEY, so that inserting a row which refers to a locked run does not wait."""
        return f"FOR NO KEY UPDATE OF {table} {'SKIP LOCKED' if skip else ''}" if self.postgres else ""

    def among(self, query: str) -> str:
        """As an array, PostgreSQL looks each one up; as a join it may prefer to scan the table."""
        return f"= ANY(ARRAY({query}))" if self.postgres else f"IN ({query})"

    def opaque(self, parameter: str, kind: str) -> str:
        """Hidden from PostgreSQL's planner. Seeing the value, it can come to plan the statement afresh each time."""
        return f"(SELECT CAST(%({parameter})s AS {kind}))" if self.postgres else f"%({parameter})s"

    def texts(self, parameter: str) -> str:
        """The members of a JSON list, as a query."""
        if self.postgres:
            return f"SELECT json_array_elements_text(CAST(%({parameter})s AS json))"
        return f"SELECT value FROM json_each(%({parameter})s)"

    def rows(self, **columns: str) -> str:
        """The JSON list of objects in `rows`, as a query. One parameter binds far faster than hundreds."""
        if self.postgres:
            typed = ", ".join(f"{name} {kind}" for name, kind in columns.items())
            # The first column is never null, so the filter passes every row. It makes the planner expect one, and so
            # use the indexes.
            first, kind = next(iter(columns.items()))
            passes = f"{first} = {unindexed(first) if kind == 'text' else f'{first} + 0'}"
            return f"SELECT * FROM json_to_recordset(CAST(%(rows)s AS json)) AS given({typed}) WHERE {passes}"
        picked = ", ".join(f"json_extract(value, '$.{name}') AS {name}" for name in columns)
        return f"SELECT {picked} FROM json_each(%(rows)s)"

    def json_list(self, columns: str) -> str:
        return f"CAST(json_build_array({columns}) AS text)" if self.postgres else f"json_array({columns})"

    def as_json(self, columns: str) -> str:
        """An aggregate: a JSON list with a list for each row, in no particular order."""
        if self.postgres:
            return f"CAST(json_agg(json_build_array({columns})) AS text)"
        return f"json_group_array(json_array({columns}))"

    def limit(self, query: str) -> str:
        """The first `limit` rows, of at most 1,000. Written so that one cached plan serves every limit."""
        return f"SELECT * FROM ({query} LIMIT 1000) first LIMIT (SELECT CAST(%(limit)s AS bigint))"

    def is_false(self, column: str) -> str:
        """SQLite uses a partial index only if its condition is spelt alike, and Django's versions spell it two ways."""
        return f"NOT {column}" if self.postgres else f"NOT {column} AND {column} = 0"

    def size(self, column: str) -> str:
        return f"octet_length({column})" if self.postgres else f"length({column})"


class Statement:
    """Decorates a function from dialect to SQL. Call the result with the statement's parameters."""

    def __init__(self, write: Callable[[Dialect], str]) -> None:
        self._write = write

    @cached_property
    def text(self) -> dict[str, str]:
        """The SQL for each database. It is written on first use, since features add to some statements."""
        return {
            vendor: " ".join(self._write(Dialect(vendor == "postgresql")).split())
            for vendor in ("postgresql", "sqlite")
        }

    @cached_property
    def _writes(self) -> bool:
        return not self.text["sqlite"].startswith("SELECT")

    def __call__(self, **parameters: Any) -> list[Any]:
        current = connection()
        if self._writes and current.vendor == "sqlite" and not current.in_atomic_block:
            # Read the clock after the wait for the write lock, or a lease could begin already expired.
            with transaction():
                return self(**parameters)
        parameters["now"] = clock.local_reading(current)
        text = self.text[current.vendor]
        current.close_if_health_check_failed()
        current.ensure_connection()
        with current.wrap_database_errors:
            kept = prepared.cursor_for(current, text)
            if kept is None:
                with current.cursor() as cursor:
                    cursor.execute(text, parameters)
                    return list(cursor.cursor.fetchall())
            # Django's wrappers and its log of queries still see the statement.
            current.validate_thread_sharing()
            wrapped = current.make_debug_cursor(kept) if current.queries_logged else current.make_cursor(kept)
            began = time.monotonic()
            wrapped.execute(text, parameters)
            rows: list[Any] = kept.fetchall()
            # The cursor is kept, and its result may be a whole history.
            kept.pgresult.clear()
            prepared.note_duration(current, began)
            return rows
