"""Counts that cost the same however many rows there are: exact up to a limit, and estimated beyond it."""

import json
from typing import Any, NamedTuple

from django.db.models import BooleanField, Exists, OuterRef, QuerySet
from django.db.models.expressions import RawSQL

from django_durable import limits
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
    found = rows.order_by(along).values(along)[: limits.COUNTED + 1].count()
    return Counted(found, True) if found <= limits.COUNTED else Counted(estimate(rows, least=limits.COUNTED), False)


def estimate(rows: QuerySet[Any], *, least: int) -> int:
    """To two significant figures."""
    guess = _planned(rows) if is_postgres() else _sampled(rows)
    return max(int(float(f"{guess:.2g}")), least)


def _planned(rows: QuerySet[Any]) -> float:
    return float(json.loads(rows.order_by().values("pk").explain(format="json"))[0]["Plan"]["Plan Rows"])


def _sampled(rows: QuerySet[Any]) -> float:
    """SQLite keeps no statistics unless it is told to, but it numbers its rows."""
    table = rows.model._meta.db_table
    with connection().cursor() as cursor:
        cursor.execute(f"SELECT (SELECT min(rowid) FROM {table}), (SELECT max(rowid) FROM {table})")
        first, last = (each or 0 for each in cursor.fetchone())
    span = last - first + 1
    picked = {first + int(index * _GOLDEN % 1 * span) for index in range(_SAMPLE)}
    is_picked = RawSQL("rowid IN (SELECT value FROM json_each(%s))", [json.dumps(list(picked))], BooleanField())
    hits = rows.model.objects.filter(is_picked, Exists(rows.filter(pk=OuterRef("pk")))).count()
    return float(span * hits / len(picked))
