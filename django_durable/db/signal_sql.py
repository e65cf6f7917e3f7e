"""The hot statements about signals: deliver, buffer, route, park and take."""

from django_durable.db.dialects import Dialect, Statement
from django_durable.db.run_sql import any_buffered

_NOT_A_REPEAT = """(CAST(%(key)s AS text) IS NULL OR (
    NOT EXISTS (SELECT 1 FROM durable_signal_receipts WHERE token = %(token)s AND idempotency_key = %(key)s)
    AND NOT EXISTS (SELECT 1 FROM durable_buffered_signals WHERE token = %(token)s AND idempotency_key = %(key)s)))"""


def _ready_run(sql: Dialect) -> str:
    """The run that can be handed this signal now, ahead of no other."""
    return f"""
        SELECT run_id FROM durable_signal_waiters waiter
        WHERE token = %(token)s AND (deadline IS NULL OR deadline > {sql.now})
            AND NOT {any_buffered("waiter.run_id")} AND {_NOT_A_REPEAT}"""


@Statement
def wake_waiting_run(sql: Dialect) -> str:
    return f"""
        UPDATE durable_runs SET due_at = {sql.now}
        WHERE id = (
            SELECT id FROM durable_runs run
            WHERE id = ({_ready_run(sql)}) AND status || '' = 'suspended'
            {sql.lock("run", skip=True)})
        RETURNING id"""


@Statement
def take_waiters(sql: Dialect) -> str:
    """Looks again: only now that the run is locked will what is seen of its waiters stay true."""
    return f"""
        DELETE FROM durable_signal_waiters WHERE run_id = %(run_id)s AND run_id = ({_ready_run(sql)})
        RETURNING position"""


@Statement
def deliver(sql: Dialect) -> str:
    return f"""
        UPDATE durable_checkpoints
        SET status = 'completed', result = %(payload)s, token = %(token)s, ended_at = {sql.now}
        WHERE run_id = %(run_id)s AND position = %(position)s RETURNING position"""


@Statement
def buffer(sql: Dialect) -> str:
    # No unique index guards the key: a second sender would wait on it. Whoever takes a signal checks again.
    return f"""
        INSERT INTO durable_buffered_signals (token, payload, idempotency_key, run_id, sent_at, routed)
        SELECT CAST(%(token)s AS text), %(payload)s, CAST(%(key)s AS text), %(owner)s, {sql.now}, false WHERE {_NOT_A_REPEAT}
        RETURNING id"""


@Statement
def keep_receipt(sql: Dialect) -> str:
    return f"""
        INSERT INTO durable_signal_receipts (token, idempotency_key, created_at)
        VALUES (%(token)s, %(key)s, {sql.now}) ON CONFLICT DO NOTHING RETURNING id"""


@Statement
def unrouted(sql: Dialect) -> str:
    return f"""
        SELECT id, token, idempotency_key IS NOT NULL FROM durable_buffered_signals buffered
        WHERE NOT routed AND id > %(after)s ORDER BY id LIMIT %(limit)s {sql.lock("buffered", skip=True)}"""


@Statement
def wake(sql: Dialect) -> str:
    """A run in mid-pass keeps its lease, and is marked so that it is due again when the pass ends."""
    runs = f"SELECT id FROM durable_runs run WHERE id {sql.among(sql.texts('run_ids'))}"
    return f"""
        UPDATE durable_runs SET woken = true, due_at = CASE
            WHEN status = 'suspended' AND (due_at IS NULL OR due_at > {sql.now}) THEN {sql.now} ELSE due_at END
        WHERE id {sql.among(f"{runs} {sql.lock('run', skip=True)}")} RETURNING id"""


@Statement
def park(sql: Dialect) -> str:
    # ON CONFLICT alone would wait for a sender that has deleted the waiter and not yet committed.
    return f"""
        INSERT INTO durable_signal_waiters (token, run_id, position, deadline, created_at)
        SELECT CAST(%(token)s AS text), %(run_id)s, %(position)s, CAST(%(deadline)s AS bigint), {sql.now}
        WHERE NOT EXISTS (SELECT 1 FROM durable_signal_waiters WHERE token = %(token)s)
        ON CONFLICT DO NOTHING RETURNING token"""


@Statement
def unpark(sql: Dialect) -> str:
    return "DELETE FROM durable_signal_waiters WHERE run_id = %(run_id)s RETURNING token"


@Statement
def oldest(sql: Dialect) -> str:
    # As a range: given equality, PostgreSQL may walk the primary key through every other token's signals.
    return """
        SELECT id FROM durable_buffered_signals
        WHERE token BETWEEN %(token)s AND %(token)s AND sent_at < %(before)s ORDER BY token, id LIMIT 1"""


@Statement
def take(sql: Dialect) -> str:
    return "DELETE FROM durable_buffered_signals WHERE id = %(id)s RETURNING token, payload, idempotency_key"
