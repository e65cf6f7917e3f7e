"""The statements with which a worker keeps its row. Each is one round trip, and holds no lock after it."""

from django_durable.db.dialects import Dialect, Statement


@Statement
def beat(sql: Dialect) -> str:
    # An upsert, since another worker may have deleted this one's row while it was frozen.
    return f"""
        INSERT INTO durable_workers (
            id, host, pid, queues, workflows, format, concurrency, busy, running, stopping,
            passes, started_at, beat_at, late_at, expires_at)
        VALUES (
            %(id)s, %(host)s, %(pid)s, %(queues)s, %(workflows)s, %(format)s, %(concurrency)s, %(busy)s, %(running)s,
            %(stopping)s, %(passes)s, {sql.now} - %(age)s, {sql.now}, {sql.now} + %(late_after)s, {sql.now} + %(span)s)
        ON CONFLICT (id) DO UPDATE SET
            workflows = excluded.workflows, busy = excluded.busy, running = excluded.running,
            stopping = excluded.stopping, passes = excluded.passes, beat_at = excluded.beat_at,
            late_at = excluded.late_at, expires_at = excluded.expires_at
        RETURNING beat_at"""


@Statement
def clear(sql: Dialect) -> str:
    return f"DELETE FROM durable_workers WHERE id = %(id)s OR expires_at < {sql.now} RETURNING id"
