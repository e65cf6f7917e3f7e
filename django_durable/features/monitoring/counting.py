"""Counts that cost the same however many rows there are: exact up to a limit, and estimated beyond it."""

import json
from typing import Any, NamedTuple

from django.db.models import BooleanField, QuerySet
from django.db.models.expressions import RawSQL

from django_durable import bounds
from django_durable.db.connections import connection, is_postgres

_SAMPLE = 200
# Its multiples spread evenly, and fall in step with no pattern in the rows.
_GOLDEN = 0.6180339887498949


class Counted(NamedTuple):
    number: int
    exact: bool


def count(rows: QuerySet[Any], along: str, *, exact: bool = False) -> Counted:
    """`along` is the column in whose order an index has these rows. Unordered, PostgreSQL may scan the table."""
    if exact:
        return Counted(rows.count(), True)
    query, parameters = _sql(rows.order_by(along).values(along))
    # Not knowing the limit, PostgreSQL follows the index, even if it thinks that a table which has just grown is small.
    found = _row(f"SELECT count(*) FROM ({query} LIMIT (SELECT {bounds.COUNTED + 1})) counted", parameters)[0]
    return settle(found, rows)


def settle(found: int, rows: QuerySet[Any]) -> Counted:
    """`found` is how many there were when counting stopped, just past the limit."""
    return Counted(found, True) if found <= bounds.COUNTED else Counted(estimate(rows, least=bounds.COUNTED), False)


def estimate(rows: QuerySet[Any], *, least: int) -> int:
    """To two significant figures."""
    guess = _planned(rows) if is_postgres() else _sampled(rows)
    return max(int(float(f"{guess:.2g}")), least)


def _planned(rows: QuerySet[Any]) -> float:
    return float(json.loads(rows.order_by().values("pk").explain(format="json"))[0]["Plan"]["Plan Rows"])


def _sampled(rows: QuerySet[Any]) -> float:
    """SQLite keeps no statistics unless it is told to, but it numbers its rows."""
    table = rows.model._meta.db_table
    first, last = _row(f"SELECT (SELECT min(rowid) FROM {table}), (SELECT max(rowid) FROM {table})")
    span = (last or 0) - (first or 0) + 1
    picked = {(first or 0) + int(index * _GOLDEN % 1 * span) for index in range(_SAMPLE)}
    is_picked = RawSQL("rowid IN (SELECT value FROM json_each(%s))", [json.dumps(list(picked))], BooleanField())
    query, parameters = _sql(rows.filter(is_picked).order_by().values("pk"))
    # Or it would follow the index that has all of these rows.
    query = query.replace(f'FROM "{table}"', f'FROM "{table}" NOT INDEXED', 1)
    return float(span * _row(f"SELECT count(*) FROM ({query})", parameters)[0] / len(picked))


def _sql(rows: QuerySet[Any, Any]) -> tuple[str, Any]:
    query, parameters = rows.query.get_compiler(rows.db).as_sql()
    return query, parameters


def _row(query: str, parameters: Any = ()) -> Any:
    with connection().cursor() as cursor:
        cursor.execute(query, parameters)
        return cursor.fetchone()
