"""The one clock that decides what is due: the server's on PostgreSQL, this process's on SQLite."""

import time

from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import simulation
from django_durable.db.connections import connection

POSTGRES_NOW = "COALESCE(CAST(%(now)s AS bigint), CAST(EXTRACT(epoch FROM statement_timestamp()) * 1000000 AS bigint))"
SQLITE_NOW = "%(now)s"


def local_reading(current: BaseDatabaseWrapper) -> int | None:
    """The value of the `now` parameter: None where the server's clock is to be read."""
    if current.vendor == "postgresql" and not simulation.active:
        return None
    return time.time_ns() // 1000


def now() -> int:
    current = connection()
    if (reading := local_reading(current)) is not None:
        return reading
    with current.cursor() as cursor:
        cursor.execute(f"SELECT {POSTGRES_NOW}", {"now": None})
        return int(cursor.fetchone()[0])
