"""The statements that report a save, and signal the runs that watch its row."""

from django_durable import conf
from django_durable.db import clock, wakeups
from django_durable.db.connections import connection
from django_durable.db.dialects import Dialect, Statement


@Statement
def _report_save(sql: Dialect) -> str:
    """Buffer a signal about a saved row. On PostgreSQL, also notify the workers if a run watches the row."""
    # The signal is inserted whether or not a run watches, since a run may start watching before this commits.
    insert = f"""
        INSERT INTO durable_buffered_signals (token, payload, sent_at, routed)
        VALUES (%(token)s, 'null', {sql.now}, false)"""
    watched = "SELECT 1 FROM durable_signal_waiters WHERE watches = %(token)s LIMIT 1"
    notify = f"SELECT pg_notify('{wakeups.CHANNEL}', '') FROM ({watched}) watched WHERE %(notify)s"
    return f"WITH saved AS ({insert}) {notify}" if sql.postgres else insert


def report_save(token: str) -> None:
    """Report a save to the router, in exactly one statement.

    The SQL is run directly, since calling a `Statement` would begin a transaction on SQLite. It includes the
    notification, which would otherwise be a second statement.
    """
    current = connection()
    parameters = {"token": token, "now": clock.local_reading(current), "notify": conf.get().notify}
    with current.cursor() as cursor:
        cursor.execute(_report_save.text[current.vendor], parameters)


@Statement
def signal_watchers(sql: Dialect) -> str:
    """Buffer a signal for each wait that watches one of these rows, unless the wait has one already.

    One signal is enough, however often the row is saved before the run reads it.
    """
    return f"""
        INSERT INTO durable_buffered_signals (token, payload, run_id, sent_at, routed)
        SELECT token, 'null', run_id, {sql.now}, false FROM durable_signal_waiters waiter
        WHERE watches IS NOT NULL AND watches {sql.among(sql.texts("tokens"))}
            AND (SELECT 1 FROM durable_buffered_signals WHERE token = waiter.token LIMIT 1) IS NULL
        RETURNING id"""
