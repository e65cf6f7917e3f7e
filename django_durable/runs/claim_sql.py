"""The statements that find runs which are due, and take leases on them."""

from typing import Any

from django_durable import hooks
from django_durable.db.connections import is_postgres, transaction
from django_durable.db.dialects import Dialect, Statement, to_json, unindexed
from django_durable.runs import lane_sql
from django_durable.runs.hooks import RunHooks
from django_durable.runs.periodic_jobs import PeriodicJob
from django_durable.runs.run_sql import ENTRY_COLUMNS

# A short history of small values comes with the claim. The pass fetches any other, so as not to hold up the poller.
_SHORT, _SMALL = 32, 8192
# A poll's rows begin with this many columns of the kernel's. Then come one for each periodic job, and the run's.
_OUTLOOK_COLUMNS = 4


def feature_columns(sql: Dialect) -> dict[str, str]:
    """Return the expressions that features add to the claim, by name."""
    return {name: text for each in hooks.of(RunHooks) for name, text in each.claim_columns(sql).items()}


def _columns(sql: Dialect) -> str:
    """Return the columns of a `Snapshot`, in its order."""
    kernel_columns = f"""
        id, workflow, version, format, generation, CASE WHEN {sql.size("input")} <= {_SMALL} THEN input END,
        patches, suspended_after, mended, crashes, setbacks, cancelling, error <> '', parent_id, captured, priority,
        was_due_at, {sql.now},
        (SELECT {sql.as_json(ENTRY_COLUMNS)} FROM durable_checkpoints
         WHERE run_id = durable_runs.id AND position <= {_SHORT} AND COALESCE({sql.size("result")}, 0) <= {_SMALL}),
        {_summary_of_last(sql, "durable_runs.id")}"""
    return ", ".join([kernel_columns, *feature_columns(sql).values()])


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


def _next_due(sql: Dialect) -> str:
    return f"(SELECT due_at FROM durable_runs WHERE due_at > {sql.now} ORDER BY due_at LIMIT 1)"


@Statement
def next_due(sql: Dialect) -> str:
    """Select when the next run becomes due."""
    return f"SELECT {_next_due(sql)}"


def _outlook(sql: Dialect) -> str:
    """Select what a poll learns besides its claims."""
    columns = [sql.now, _next_due(sql), lane_sql.top_priority(sql), lane_sql.unserved(sql)]
    columns += [job.next_time_sql(sql) for job in hooks.of(PeriodicJob)]
    return f"SELECT {', '.join(columns)}"


@Statement
def _claim_due(sql: Dialect) -> str:
    claim = _claim(sql, "id " + sql.among(sql.limit(lane_sql.due(sql))))
    if sql.postgres:
        # A claim that is lost fails the fence, as after any crash. The end of a sleep is a checkpoint, and is flushed.
        return f"""
            WITH RECURSIVE {lane_sql.lanes(sql)}, claimed(run) AS ({claim}),
            woken AS ({_end_sleeps(sql, "claimed")} RETURNING id)
            SELECT * FROM ({_outlook(sql)}) outlook LEFT JOIN claimed ON true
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
            {_outlook(sql)}, ({lane_sql.due(sql)} LIMIT 1)) seen"""


def poll(**parameters: Any) -> tuple[Any, list[Any]]:
    """Return the columns of `_outlook`, and the rows of the runs that were claimed."""
    if is_postgres():
        rows = _claim_due(**parameters)
        width = _OUTLOOK_COLUMNS + len(hooks.of(PeriodicJob))
        return rows[0][:width], [row[width:] for row in rows if row[width] is not None]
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
            WHERE run_id = %(run_id)s AND position = %(position)s AND status = 'waiting'
                AND token = %(dispatch_id)s)""",
    )


@Statement
def one(sql: Dialect) -> str:
    return f"SELECT {_columns(sql)} FROM durable_runs WHERE id = %(run_id)s"


@Statement
def unfinished(sql: Dialect) -> str:
    return f"""
        SELECT {_columns(sql)} FROM durable_runs
        WHERE id > %(after)s AND ended_at IS NULL ORDER BY id LIMIT %(limit)s"""
