"""The statements that find runs which are due, and take leases on them."""

from typing import Any

from django_durable import hooks
from django_durable.db import clock
from django_durable.db.connections import is_postgres, transaction
from django_durable.db.dialects import Dialect, Statement, to_json, unindexed
from django_durable.runs import lane_sql
from django_durable.runs.hooks import RunHooks
from django_durable.runs.periodic_jobs import PeriodicJob
from django_durable.runs.run_sql import ENTRY_COLUMNS

# The claim returns a run's first checkpoints and its small values. The pass fetches the rest itself, so that a large
# history does not slow down the poll.
_INLINE_CHECKPOINTS = 32
_INLINE_SIZE = 8192
# Each row of a poll has this many status columns, then one for each periodic job, and then the claimed run's columns.
_STATUS_COLUMNS = 4


def feature_columns(sql: Dialect) -> dict[str, str]:
    """Return the expressions that features add to the claim, by name."""
    return {name: text for each in hooks.of(RunHooks) for name, text in each.claim_columns(sql).items()}


def _columns(sql: Dialect) -> str:
    """Return the columns of a `Snapshot`, in its order."""
    is_small_input = f"{sql.size('input')} <= {_INLINE_SIZE}"
    is_small_result = f"COALESCE({sql.size('result')}, 0) <= {_INLINE_SIZE}"
    kernel_columns = f"""
        id, workflow, version, format, generation, CASE WHEN {is_small_input} THEN input END,
        patches, suspended_after, suspended_by, mended, crashes, setbacks, cancelling, has_undo, error <> '',
        parent_id, captured AS raw_captured, tenant, COALESCE(labels_json, '') <> '', priority, was_due_at, {sql.now},
        (SELECT {sql.as_json(ENTRY_COLUMNS)} FROM durable_checkpoints
         WHERE run_id = durable_runs.id AND position <= {_INLINE_CHECKPOINTS} AND {is_small_result}),
        {_summary_of_last(sql, "durable_runs.id")}"""
    return ", ".join([kernel_columns, *feature_columns(sql).values()])


def _of_last_checkpoint(column: str, run_id: str) -> str:
    """Return a subquery for one column of a run's last checkpoint."""
    return f"(SELECT {column} FROM durable_checkpoints WHERE run_id = {run_id} ORDER BY position DESC LIMIT 1)"


def _summary_of_last(sql: Dialect, run_id: str) -> str:
    """Return a subquery for the fields of a `LastCheckpoint`, as a JSON list."""
    return _of_last_checkpoint(sql.json_list("position, kind, status, seen"), run_id)


@Statement
def last_checkpoint(sql: Dialect) -> str:
    return f"SELECT {_summary_of_last(sql, '%(run_id)s')}"


def _end_sleeps(sql: Dialect, claimed: str) -> str:
    """Return an UPDATE that completes each claimed run's last checkpoint, if that is a sleep whose time has come.

    Doing this with the claim saves one commit between a timer and the next step. A sleep in a branch is left to its
    pass.
    """
    latest = sql.among(f"SELECT {_of_last_checkpoint('id', 'claimed.run')} FROM {claimed}")
    return f"""
        UPDATE durable_checkpoints SET status = 'completed', ended_at = {sql.now}
        WHERE id {latest} AND {unindexed("status")} = 'sleeping' AND seen IS NULL AND wake_at <= {sql.now}"""


def _claim(sql: Dialect, which: str) -> str:
    """Return an UPDATE that leases the runs that match `which`. Claiming a run that is still running counts a crash."""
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


def _poll_status(sql: Dialect) -> str:
    """Select the time, the next due time, whether a run is due, the unserved workflows, and each job's next time."""
    columns = [sql.now, _next_due(sql), lane_sql.is_any_due(sql), lane_sql.unserved(sql)]
    columns += [job.next_time_sql(sql) for job in hooks.of(PeriodicJob)]
    return f"SELECT {', '.join(columns)}"


@Statement
def _claim_due(sql: Dialect) -> str:
    return _claim_up_to_limit(sql, lane_sql.due(sql))


@Statement
def _claim_due_in_start_order(sql: Dialect) -> str:
    """For the test kit. Its clock is frozen, so many runs are due at the same instant."""
    return _claim_up_to_limit(sql, lane_sql.due(sql, in_start_order=True))


def _claim_up_to_limit(sql: Dialect, due: str) -> str:
    """Claim the first `limit` runs of `due`. On PostgreSQL, also end their sleeps and select the poll's status."""
    claim = _claim(sql, "id " + sql.among(sql.limit(due)))
    if sql.postgres:
        # With `unflushed`, the commit does not wait for the disk. That is safe for a claim: if it is lost, the pass's
        # writes fail the lease check, as after any crash. Ending a sleep changes a checkpoint, so that is always
        # flushed.
        return f"""
            WITH RECURSIVE {lane_sql.lanes(sql)}, claimed(run) AS ({claim}),
            woken AS ({_end_sleeps(sql, "claimed")} RETURNING id)
            SELECT * FROM ({_poll_status(sql)}) outlook LEFT JOIN claimed ON true
            WHERE CASE WHEN {sql.opaque("unflushed", "boolean")} AND NOT EXISTS (SELECT 1 FROM woken)
                THEN set_config('synchronous_commit', 'off', true) IS NOT NULL ELSE true END"""
    return f"WITH RECURSIVE {lane_sql.lanes(sql)} {claim}"


@Statement
def _end_sleeps_of(sql: Dialect) -> str:
    """End the due sleeps of runs that were just claimed. SQLite needs a separate statement for this."""
    return _end_sleeps(sql, "(SELECT value AS run FROM json_each(%(run_ids)s)) claimed")


@Statement
def _poll_status_and_first_due(sql: Dialect) -> str:
    """Select the poll's status and the id of one due run, without writing. For SQLite."""
    return f"""
        SELECT * FROM (
            WITH RECURSIVE {lane_sql.lanes(sql)}
            {_poll_status(sql)}, ({lane_sql.due(sql)} LIMIT 1)) seen"""


def poll(**parameters: Any) -> tuple[Any, list[Any]]:
    """Claim due runs. Return the columns of `_poll_status`, and a row for each run that was claimed."""
    if is_postgres():
        claim_due = _claim_due_in_start_order if clock.override else _claim_due
        rows = claim_due(**parameters)
        width = _STATUS_COLUMNS + len(hooks.of(PeriodicJob))
        return rows[0][:width], [row[width:] for row in rows if row[width] is not None]
    # Read first, because on SQLite even an UPDATE of no rows takes the write lock from the application.
    *poll_status, first_due = _poll_status_and_first_due(**parameters)[0]
    if first_due is None or not parameters["limit"]:
        return poll_status, []
    with transaction():
        rows = _claim_due(**parameters)
        _end_sleeps_of(run_ids=to_json([row[0] for row in rows]))
    return poll_status, rows


@Statement
def claim_dispatched(sql: Dialect) -> str:
    """Claim a suspended run, if its step at `position` is still waiting under this dispatch id."""
    return _claim(
        sql,
        f"""id = %(run_id)s AND status = 'suspended' AND {lane_sql.is_served(sql, "durable_runs")} AND EXISTS (
            SELECT 1 FROM durable_checkpoints
            WHERE run_id = %(run_id)s AND position = %(position)s AND status = 'waiting'
                AND token = %(dispatch_id)s)""",
    )


@Statement
def one(sql: Dialect) -> str:
    """Select the snapshot of one run, without claiming it."""
    return f"SELECT {_columns(sql)} FROM durable_runs WHERE id = %(run_id)s"


@Statement
def unfinished(sql: Dialect) -> str:
    """Select the snapshots of one page of unfinished runs, in the order of their ids."""
    return f"""
        SELECT {_columns(sql)} FROM durable_runs
        WHERE id > %(after)s AND ended_at IS NULL ORDER BY id LIMIT %(limit)s"""
