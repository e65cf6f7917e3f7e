"""The one clock that decides what is due: the server's on PostgreSQL, this process's on SQLite."""

import time
from typing import Protocol

from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable.db.connections import connection

POSTGRES_NOW = "COALESCE(CAST(%(now)s AS bigint), CAST(EXTRACT(epoch FROM statement_timestamp()) * 1000000 AS bigint))"
SQLITE_NOW = "%(now)s"


class Override(Protocol):
    """The test kit, while it controls the clock. No worker shares its time, so `drain()` does the work that is due."""

    def drain(self) -> int: ...


# Set by the test kit, which moves this process's time. The server's clock is not read while this is set.
override: Override | None = None


def local_reading(wrapper: BaseDatabaseWrapper) -> int | None:
    """Return the value for a statement's `now` parameter: this process's time, or None to use the server's clock."""
    if wrapper.vendor == "postgresql" and not override:
        return None
    return time.time_ns() // 1000


def now() -> int:
    """Return the current time in microseconds since the epoch. On PostgreSQL this normally takes a query."""
    wrapper = connection()
    reading = local_reading(wrapper)
    if reading is not None:
        return reading
    with wrapper.cursor() as cursor:
        cursor.execute(f"SELECT {POSTGRES_NOW}", {"now": None})
        return int(cursor.fetchone()[0])
