"""The statements that lock a topic and copy its broadcasts."""

from django_durable.db.connections import connection, is_postgres
from django_durable.db.dialects import Dialect, Statement
from django_durable.names import digest


def lock_topic(topic: str, *, wait: bool) -> bool:
    """Lock the topic for the rest of the transaction. Without `wait`, return False if it is locked already.

    SQLite has one writer at a time, and needs no lock.
    """
    if not is_postgres():
        return True
    function = "pg_advisory_xact_lock" if wait else "pg_try_advisory_xact_lock"
    with connection().cursor() as cursor:
        cursor.execute(f"SELECT {function}(%s)", [int(digest("topic", topic)[:15], 16)])
        return wait or bool(cursor.fetchone()[0])


@Statement
def copy_broadcasts(sql: Dialect) -> str:
    """Buffer on each subscriber's token the broadcasts that it has not had yet, up to the id `until`."""
    return f"""
        INSERT INTO durable_buffered_signals (token, payload, run_id, sent_at, routed, place)
        SELECT own.token, log.payload, own.run_id, log.sent_at, %(routed)s, log.place
        FROM durable_subscribers own
        CROSS JOIN durable_broadcasts log
        WHERE own.token {sql.among(sql.texts("tokens"))}
            AND log.topic = own.topic AND log.id > own.heard AND log.id <= %(until)s
        ORDER BY log.id
        RETURNING id"""
