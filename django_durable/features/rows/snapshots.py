"""A row as one save left it, so that a condition can be judged against a state that has since passed.

A snapshot is a JSON object with the text of each column, by "table.column". The database writes that text and reads it
back, so a condition means the same for a snapshot as for the row itself.
"""

import json
from collections.abc import Iterator
from typing import Any

from django.core.exceptions import EmptyResultSet, FullResultSet
from django.db import connections
from django.db.models import F, Func, Model, Q, QuerySet, Subquery, TextField
from django.db.models.expressions import Col, RawSQL
from django.db.models.functions import Now
from django.db.models.sql import Query

from django_durable import bounds


class _Snapshot(Func):
    """The snapshot of the given columns. One whose text is too long has `false`."""

    output_field = TextField()

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
        pieces = []
        keys: list[str] = []
        for column in self.get_source_expressions():
            sql, parameters = compiler.compile(column)
            assert not parameters
            # SQLite's quote() keeps a value's type, and every digit of a float.
            text = f"CAST({sql} AS text)" if connection.vendor == "postgresql" else f"quote({sql})"
            quoted = f"CAST(to_json({text}) AS text)" if connection.vendor == "postgresql" else f"json_quote({text})"
            limit = bounds.WATCHED_COLUMN_LENGTH
            pieces.append(f"%s || CASE WHEN length({text}) > {limit} THEN 'false' ELSE COALESCE({quoted}, 'null') END")
            keys.append(f"{',' if keys else '{'}{json.dumps(_key_of(column))}:")
        return f"({' || '.join(pieces)} || '}}')", keys


def query_for(model: type[Model], pk: Any, using: str) -> "QuerySet[Any, str]":
    """Return the query for a row's snapshot. It has no result if the row is gone."""
    columns = [F(field.attname) for field in model._meta.concrete_fields]
    return model._base_manager.using(using).filter(pk=pk).order_by().values_list(_Snapshot(*columns), flat=True)


class Condition:
    """A condition, compiled so that it can be judged against snapshots."""

    def __init__(self, model: type[Model], condition: Q, using: str) -> None:
        self._connection = connections[using]
        self._query = model._base_manager.using(using).filter(condition).query
        parts = list(_parts_of(self._query.where))
        self._columns = {_key_of(each): each for each in parts if isinstance(each, Col)}
        own_tables = {each._meta.db_table for each in (model, *model._meta.get_parent_list())}
        is_own = all(
            each.alias in own_tables and self._is_joined_by_inheritance(each) for each in self._columns.values()
        )
        # Other rows and the time are as they are now. Together with a past state, they might match by accident.
        is_about_row_alone = not any(isinstance(each, Query | Subquery | RawSQL | Now) for each in parts)
        self._can_judge = bool(self._columns) and is_own and is_about_row_alone

    def _is_joined_by_inheritance(self, column: Col) -> bool:
        """Return whether the column is in the model's own table, or in that of one of its parents."""
        join: Any = self._query.alias_map[column.alias]
        while join.parent_alias:
            if not getattr(join.join_field.remote_field, "parent_link", False):
                return False
            join = self._query.alias_map[join.parent_alias]
        return True

    def matches(self, snapshot: dict[str, Any] | None) -> bool:
        """Return whether the snapshot matches. False if it cannot tell, as for a condition on a related row."""
        if not (snapshot and self._can_judge) or any(snapshot.get(key, False) is False for key in self._columns):
            return False
        try:
            where, where_parameters = self._query.get_compiler(connection=self._connection).compile(self._query.where)
        except (EmptyResultSet, FullResultSet):
            return False
        # Each table that the condition names is replaced by a row of the snapshot's values.
        quote: Any = self._connection.ops.quote_name
        tables = []
        parameters = []
        for alias in {each.alias for each in self._columns.values()}:
            selected = []
            for key, column in self._columns.items():
                if column.alias == alias:
                    sql, value = self._literal(column.target, snapshot[key])
                    selected.append(f"{sql} AS {quote(column.target.column)}")
                    parameters.append(value)
            tables.append(f"(SELECT {', '.join(selected)}) {quote(alias)}")
        with self._connection.cursor() as cursor:
            cursor.execute(f"SELECT 1 FROM {', '.join(tables)} WHERE {where}", [*parameters, *where_parameters])
            return cursor.fetchone() is not None

    def _literal(self, field: Any, text: str | None) -> tuple[str, Any]:
        """Return the SQL and the parameter that stand for one column's value."""
        collation = getattr(field, "db_collation", None)
        collate = f" COLLATE {self._connection.ops.quote_name(collation)}" if collation else ""
        if self._connection.vendor == "postgresql":
            return f"CAST(CAST(%s AS text) AS {field.cast_db_type(self._connection)}){collate}", text
        if text is None or text == "NULL":
            return "%s", None
        if text.startswith("'"):
            return f"CAST(%s AS text){collate}", text[1:-1].replace("''", "'")
        if text.startswith("X'"):
            return "%s", bytes.fromhex(text[2:-1])
        return ("CAST(%s AS integer)", int(text)) if text.lstrip("-").isdecimal() else ("CAST(%s AS real)", float(text))


def _key_of(column: Any) -> str:
    return f"{column.target.model._meta.db_table}.{column.target.column}"


def _parts_of(expression: Any) -> Iterator[Any]:
    """Yield the expression and all the expressions in it."""
    yield expression
    if hasattr(expression, "get_source_expressions") and not isinstance(expression, Query):
        for each in expression.get_source_expressions():
            yield from _parts_of(each)
