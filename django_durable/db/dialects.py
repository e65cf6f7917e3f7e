"""Runs hand-written SQL on PostgreSQL and SQLite. `Dialect` has the few fragments that differ between them."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.utils.functional import cached_property

from django_durable.db import clock, prepared
from django_durable.db.connections import connection, transaction
from django_durable.db.statement_values import StatementValues, with_values_decoded

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def unindexed(column: str) -> str:
    """Return an expression that equals a text column but cannot use its index.

    Use it when the query's other condition finds far fewer rows, to make the planner search by that condition.
    """
    return f"{column} || ''"


@dataclass(frozen=True)
class Dialect:
    """Builds the SQL fragments that differ between PostgreSQL and SQLite."""

    postgres: bool

    @property
    def now(self) -> str:
        """An expression for the current time, in microseconds since the epoch."""
        return clock.POSTGRES_NOW if self.postgres else clock.SQLITE_NOW

    def lock(self, table: str, *, skip: bool) -> str:
        """Return the clause that locks the selected rows of a table, or "" on SQLite. `skip` adds SKIP LOCKED.

        The lock is FOR NO KEY UPDATE, so that inserting a row which refers to a locked run does not wait.
        """
        return f"FOR NO KEY UPDATE OF {table} {'SKIP LOCKED' if skip else ''}" if self.postgres else ""

    def among(self, query: str) -> str:
        """Return the equivalent of `IN (query)`.

        On PostgreSQL it uses an array, so that each value is looked up. For a join, the planner may scan the table.
        """
        return f"= ANY(ARRAY({query}))" if self.postgres else f"IN ({query})"

    def opaque(self, parameter: str, kind: str) -> str:
        """Return a placeholder of SQL type `kind` whose value is hidden from PostgreSQL's planner.

        A planner that sees the value may decide to plan the statement again at every call.
        """
        return f"(SELECT CAST(%({parameter})s AS {kind}))" if self.postgres else f"%({parameter})s"

    def texts(self, parameter: str) -> str:
        """Return a query that selects the members of the JSON list in the named parameter."""
        if self.postgres:
            return f"SELECT json_array_elements_text(CAST(%({parameter})s AS json))"
        return f"SELECT value FROM json_each(%({parameter})s)"

    def rows(self, **columns: str) -> str:
        """Return a query that selects from the JSON list of objects in the `rows` parameter.

        `columns` maps each name to its SQL type. One JSON parameter binds far faster than hundreds of separate ones.
        """
        if self.postgres:
            typed = ", ".join(f"{name} {kind}" for name, kind in columns.items())
            # The first column is never null, so the filter passes every row. It makes the planner expect a single row,
            # and so use the indexes.
            first, kind = next(iter(columns.items()))
            always_true = f"{first} = {unindexed(first) if kind == 'text' else f'{first} + 0'}"
            return f"SELECT * FROM json_to_recordset(CAST(%(rows)s AS json)) AS given({typed}) WHERE {always_true}"
        picked = ", ".join(f"json_extract(value, '$.{name}') AS {name}" for name in columns)
        return f"SELECT {picked} FROM json_each(%(rows)s)"

    def json_list(self, columns: str) -> str:
        """Return an expression for the text of a JSON list of these columns."""
        return f"CAST(json_build_array({columns}) AS text)" if self.postgres else f"json_array({columns})"

    def as_json(self, columns: str) -> str:
        """Return an aggregate that builds a JSON list with a list for each row, in no particular order."""
        if self.postgres:
            return f"CAST(json_agg(json_build_array({columns})) AS text)"
        return f"json_group_array(json_array({columns}))"

    def limit(self, query: str) -> str:
        """Limit the query to the number of rows in the `limit` parameter, and to at most 1,000.

        It is written so that one cached plan serves every limit.
        """
        return f"SELECT * FROM ({query} LIMIT 1000) first LIMIT (SELECT CAST(%(limit)s AS bigint))"

    def is_false(self, column: str) -> str:
        """Return a condition that a boolean column is false.

        SQLite uses a partial index only if the query spells the condition as the index does. Django's versions spell it
        in two ways, so both are included.
        """
        return f"NOT {column}" if self.postgres else f"NOT {column} AND {column} = 0"

    def size(self, column: str) -> str:
        """Return an expression for the size in bytes of a column of ASCII text."""
        return f"octet_length({column})" if self.postgres else f"length({column})"


class Statement:
    """A decorator that turns a function from `Dialect` to SQL into a statement that can be called.

    It encrypts and decrypts values, which it knows by their names: see `statement_values.py`.
    """

    def __init__(self, build_sql: Callable[[Dialect], str]) -> None:
        self._build_sql = build_sql

    @cached_property
    def text(self) -> dict[str, str]:
        """The SQL for each database vendor. It is built on first use, because features add to some statements."""
        return {
            vendor: " ".join(self._build_sql(Dialect(vendor == "postgresql")).split())
            for vendor in ("postgresql", "sqlite")
        }

    @cached_property
    def _is_write(self) -> bool:
        return not self.text["sqlite"].startswith("SELECT")

    @cached_property
    def _values(self) -> StatementValues:
        # Two threads may each build one, so a call must not rely on getting the same object twice.
        return StatementValues(" ".join(self.text.values()))

    def __call__(self, **parameters: Any) -> list[Any]:
        """Run the statement with these parameters, plus `now`, and return all of its rows.

        The parameter `rows` may be a list of dicts, or its JSON.
        """
        if self._values.upload(parameters):
            # A file is listed in the same transaction as the row that refers to it.
            with transaction(savepoint=False):
                return self._run_with_values(parameters)
        return self._run_with_values(parameters)

    def _run_with_values(self, parameters: dict[str, Any]) -> list[Any]:
        if self._values.names:
            self._values.to_columns(parameters)
        if isinstance(parameters.get("rows"), list):
            parameters["rows"] = to_json(parameters["rows"])
        rows, value_indexes = self._run(parameters)
        return with_values_decoded(rows, value_indexes)

    def _run(self, parameters: dict[str, Any]) -> tuple[list[Any], list[int]]:
        """Return the rows as they are stored, and the indexes of the columns that are values."""
        wrapper = connection()
        if self._is_write and wrapper.vendor == "sqlite" and not wrapper.in_atomic_block:
            # Read the clock after the wait for the write lock, or a lease could begin already expired.
            with transaction():
                return self._run(parameters)
        parameters["now"] = clock.local_reading(wrapper)
        text = self.text[wrapper.vendor]
        wrapper.close_if_health_check_failed()
        wrapper.ensure_connection()
        with wrapper.wrap_database_errors:
            prepared_cursor = prepared.cursor_for(wrapper, text)
            if prepared_cursor is None:
                with wrapper.cursor() as cursor:
                    cursor.execute(text, parameters)
                    value_indexes = self._values.value_indexes(cursor.cursor)
                    return list(cursor.cursor.fetchall()), value_indexes
            # Wrap the cursor, so that Django's execute wrappers and its query log still see the statement.
            wrapper.validate_thread_sharing()
            wrapped = (
                wrapper.make_debug_cursor(prepared_cursor)
                if wrapper.queries_logged
                else wrapper.make_cursor(prepared_cursor)
            )
            began = time.monotonic()
            wrapped.execute(text, parameters)
            value_indexes = self._values.value_indexes(prepared_cursor)
            rows: list[Any] = prepared_cursor.fetchall()
            # Free the result now: the cursor is cached, and the result may be a run's whole history.
            prepared_cursor.pgresult.clear()
            prepared.note_duration(wrapper, began)
            return rows, value_indexes
