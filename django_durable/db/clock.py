"""The one clock that decides what is due: the server's on PostgreSQL, this process's on SQLite."""

import time
from typing import Protocol

from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable.db.connections import connection

POSTGRES_NOW = "COALESCE(CAST(%(now)s AS bigint), CAST(EXTRACT(epoch FROM statement_timestamp()) * 1000000 AS bigint))"
SQLITE_NOW = "%(now)s"


class Override(Protocol):
    """Whoever has stopped the clock. No worker shares that time, so they do the work that is due themselves."""

    def drain(self) -> int: ...


# Set by the test kit, which moves this process's time. The server's is then not read.
override: Override | None = None


def local_reading(current: BaseDatabaseWrapper) -> int | None:
    """The value of the `now` parameter: None where the server's clock is to be read."""
    if current.vendor == "postgresql" and not override:
        return None
    return time.time_ns() // 1000


def now() -> int:
    current = connection()
    if (reading := local_reading(current)) is not None:
        return reading
    with current.cursor() as cursor:
        cursor.execute(f"SELECT {POSTGRES_NOW}", {"now": None})
        return int(cursor.fetchone()[0])
