"""The statements that find runs which are due, and take leases on them."""

from typing import Any

from django_durable.db import lane_sql, schedule_sql, stream_sql
from django_durable.db.connections import is_postgres, transaction
from django_durable.db.dialects import Dialect, Statement, to_json, unindexed
from django_durable.db.run_sql import ENTRY_COLUMNS

# A short history of small values comes with the claim. The pass fetches any other, so as not to hold up the poller.
_SHORT, _SMALL = 32, 8192
# How many columns of a poll's rows come before the run's.
_SEEN = 7


def _columns(sql: Dialect) -> str:
    return f"""
        id, workflow, version, format, generation, CASE WHEN {sql.size("input")} <= {_SMALL} THEN input END,
        patches, suspended_after, mended, crashes, setbacks, cancelling, error <> '', parent_id, captured, priority,
        was_due_at, {sql.now},
        (SELECT {sql.as_json("call, state")} FROM durable_turns
         WHERE run_id = durable_runs.id AND {unindexed("state")} <> 'spent'),
        (SELECT {sql.as_json(ENTRY_COLUMNS)} FROM durable_checkpoints
         WHERE run_id = durable_runs.id AND position <= {_SHORT} AND COALESCE({sql.size("result")}, 0) <= {_SMALL}),
        {stream_sql.newest("total", "durable_runs.id")},
        {_summary_of_last(sql, "durable_runs.id")}"""


def _last(column: str, run_id: str) -> str:
    return f"(SELECT {column} FROM durable_checkpoints WHERE run_id = {run_id} ORDER BY position DESC LIMIT 1)"


def _summary_of_last(sql: Dialect, run_id: str) -> str:
    return _last(sql.json_list("position, kind, status, seen"), run_id)


@Statement
def last_checkpoint(sql: Dialect) -> str:
    return f"SELECT {_summary_of_last(sql, '%(run_id)s')}"


def _end_sleeps(sql: Dialect, claimed: str) -> str:
    """Made with the claim, this is one commit fewer between a timer and the next step. Branches end their own."""
    latest = sql.among(f"SELECT {_last('id', 'claimed.run')} FROM {claimed}")
    return f"""
        UPDATE durable_checkpoints SET status = 'completed', ended_at = {sql.now}
        WHERE id {latest} AND {unindexed("status")} = 'sleeping' AND seen IS NULL AND wake_at <= {sql.now}"""


def _claim(sql: Dialect, which: str) -> str:
    return f"""
        UPDATE durable_runs
        SET status = 'running', lease = %(lease)s, due_at = {sql.now} + %(span)s, woken = false,
            claimed_at = {sql.now}, was_due_at = due_at,
            crashes = crashes + CASE WHEN status = 'running' THEN 1 ELSE 0 END
        WHERE {which}
        RETURNING {_columns(sql)}"""


def _outlook(sql: Dialect) -> str:
    return f"""
        SELECT {sql.now},
            (SELECT due_at FROM durable_runs WHERE due_at > {sql.now} ORDER BY due_at LIMIT 1),
            (SELECT id FROM durable_buffered_signals WHERE {sql.is_false("routed")} ORDER BY id LIMIT 1) IS NOT NULL,
            (SELECT look_at FROM durable_turns WHERE look_at IS NOT NULL ORDER BY look_at LIMIT 1)"""


# The time, when a run will next become due, whether signals await routing, and when a limit's line needs a look.
outlook = Statement(_outlook)


def _seen(sql: Dialect) -> str:
    return f"{_outlook(sql)}, {schedule_sql.next_time(sql)}, {lane_sql.top_priority(sql)}, {lane_sql.unserved(sql)}"


@Statement
def _claim_due(sql: Dialect) -> str:
    claim = _claim(sql, "id " + sql.among(sql.limit(lane_sql.due(sql))))
    if sql.postgres:
        # A claim that is lost fails the fence, as after any crash. The end of a sleep is a checkpoint, and is flushed.
        return f"""
            WITH RECURSIVE {lane_sql.lanes(sql)}, claimed(run) AS ({claim}),
            woken AS ({_end_sleeps(sql, "claimed")} RETURNING id)
            SELECT * FROM ({_seen(sql)}) outlook LEFT JOIN claimed ON true
            WHERE CASE WHEN {sql.opaque("unflushed", "boolean")} AND NOT EXISTS (SELECT 1 FROM woken)
                THEN set_config('synchronous_commit', 'off', true) IS NOT NULL ELSE true END"""
    return f"WITH RECURSIVE {lane_sql.lanes(sql)} {claim}"


@Statement
def _end_sleeps_of(sql: Dialect) -> str:
    return _end_sleeps(sql, "(SELECT value AS run FROM json_each(%(run_ids)s)) claimed")


@Statement
def _outlook_and_first_due(sql: Dialect) -> str:
    return f"""
        SELECT * FROM (
            WITH RECURSIVE {lane_sql.lanes(sql)}
            {_seen(sql)}, ({lane_sql.due(sql)} LIMIT 1)) seen"""


def poll(**parameters: Any) -> tuple[Any, list[Any]]:
    """The columns of `_seen`, and the runs that were claimed."""
    if is_postgres():
        rows = _claim_due(**parameters)
        return rows[0][:_SEEN], [row[_SEEN:] for row in rows if row[_SEEN] is not None]
    # On SQLite even an UPDATE of no rows takes the write lock from the application.
    *seen, first_due = _outlook_and_first_due(**parameters)[0]
    if first_due is None or not parameters["limit"]:
        return seen, []
    with transaction():
        rows = _claim_due(**parameters)
        _end_sleeps_of(run_ids=to_json([row[0] for row in rows]))
    return seen, rows


@Statement
def claim_dispatched(sql: Dialect) -> str:
    return _claim(
        sql,
        f"""id = %(run_id)s AND status = 'suspended' AND {lane_sql.is_served(sql, "durable_runs")} AND EXISTS (
            SELECT 1 FROM durable_checkpoints
            WHERE run_id = %(run_id)s AND position = %(position)s AND status = 'waiting' AND token = %(ticket)s)""",
    )


@Statement
def one(sql: Dialect) -> str:
    return f"SELECT {_columns(sql)} FROM durable_runs WHERE id = %(run_id)s"


@Statement
def unfinished(sql: Dialect) -> str:
    return f"""
        SELECT {_columns(sql)} FROM durable_runs
        WHERE id > %(after)s AND ended_at IS NULL ORDER BY id LIMIT %(limit)s"""
