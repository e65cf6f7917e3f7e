"""The SQL that finds and counts the failed and blocked runs that need attention."""

from collections.abc import Sequence
from typing import Any

from django_durable.db.columns import PREFIX
from django_durable.db.dialects import Dialect, Statement, to_json, unindexed
from django_durable.db.scoping import Runs, ScopedStatement

# The text matches the condition of the partial indexes `durable_run_trouble` and `durable_run_cause`.
_UNACKNOWLEDGED = "status IN ('blocked', 'failed') AND excused IS NULL"
# Only the index `durable_run_cause` has this order.
_BY_CAUSE = "failure_cause {0}, created_at {0}, id {0}"


def _has_cause(sql: Dialect, cause: str) -> str:
    """Return the condition that a run has this cause.

    Given "=", PostgreSQL would drop the cause from `_BY_CAUSE`, and might read the workflow's runs by another index.
    """
    return f"failure_cause BETWEEN {cause} AND {cause}" if sql.postgres else f"failure_cause = {cause}"


@ScopedStatement
def all_causes(sql: Dialect, runs: Runs) -> str:
    """Select each status, workflow and stored cause, with its number of runs."""
    return f"""
        SELECT status, workflow, failure_cause, count(*) FROM {runs("durable_run_cause")}
        WHERE {_UNACKNOWLEDGED} GROUP BY 1, 2, 3"""


@ScopedStatement
def causes(sql: Dialect, runs: Runs) -> str:
    """Select what `all_causes` does, but count only up to `limit` runs of each.

    The recursions skip along the index from one workflow to the next, and from one cause to the next. Each workflow's
    last cause is NULL, which stands for its runs that have none.
    """
    rows = f"FROM {runs('durable_run_cause')} WHERE {_UNACKNOWLEDGED} AND status = state"

    # Always true. It makes PostgreSQL expect few rows, or it would spend far longer compiling this than running it.
    few = f"state = {unindexed('state')}"

    def next_workflow(after: str) -> str:
        return f"(SELECT workflow {rows} AND workflow > {after} ORDER BY workflow, failure_cause LIMIT 1)"

    def next_cause(after: str) -> str:
        return f"""(
            SELECT failure_cause {rows} AND workflow = name AND failure_cause > {after}
            ORDER BY failure_cause LIMIT 1)"""

    def count(condition: str) -> str:
        return f"""(SELECT count(*) FROM (
            SELECT 1 {rows} AND workflow = name AND {condition}
            ORDER BY {_BY_CAUSE.format("ASC")} LIMIT {sql.opaque("limit", "bigint")}) counted)"""

    return f"""
        SELECT * FROM (
            WITH RECURSIVE states(state) AS (VALUES ('blocked'), ('failed')),
            workflows(state, name) AS (
                SELECT state, {next_workflow("''")} FROM states UNION ALL
                SELECT state, {next_workflow("name")} FROM workflows WHERE name IS NOT NULL),
            causes(state, name, cause) AS (
                SELECT state, name, {next_cause("''")} FROM workflows WHERE name IS NOT NULL AND {few} UNION ALL
                SELECT state, name, {next_cause("cause")} FROM causes WHERE cause IS NOT NULL),
            sizes AS MATERIALIZED (
                SELECT state, name, cause, CASE WHEN cause IS NULL THEN {count("failure_cause IS NULL")}
                    ELSE {count(_has_cause(sql, "cause"))} END AS size
                FROM causes WHERE {few})
            SELECT * FROM sizes WHERE size > 0) found"""


@ScopedStatement
def open_failures(sql: Dialect, runs: Runs) -> str:
    """Count the failed runs that need attention, up to `limit`."""
    return f"""
        SELECT count(*) FROM (
            SELECT 1 FROM {runs("durable_run_trouble")} WHERE {_UNACKNOWLEDGED} AND status = 'failed'
            ORDER BY workflow, created_at, id LIMIT %(limit)s) counted"""


def _page(sql: Dialect, table: str, condition: str, order: str) -> str:
    """Select a page of one workflow's runs. A readable error is cut short, unless the cause has to be worked out."""
    # A run of format 1 or 2 does not record whether it has undo steps.
    return f"""
        SELECT created_at, id, ended_at, tenant,
            CASE WHEN status = 'failed' AND (has_undo OR format < 3) THEN (
                SELECT 1 FROM durable_checkpoints WHERE run_id = run.id AND kind = 'undo' LIMIT 1) END,
            failure_cause,
            CASE WHEN failure_cause IS NULL OR substr(error, 1, {len(PREFIX)}) = '{PREFIX}' THEN error
                ELSE substr(error, 1, 500) END AS raw_error
        FROM {table} WHERE {_UNACKNOWLEDGED} AND status = %(status)s AND workflow = %(workflow)s AND {condition}
        ORDER BY {order} LIMIT {sql.opaque("limit", "bigint")}"""


@ScopedStatement
def newest_with_cause(sql: Dialect, runs: Runs) -> str:
    return _page(sql, runs("durable_run_cause"), _has_cause(sql, "%(cause)s"), _BY_CAUSE.format("DESC"))


@ScopedStatement
def newest_without_cause(sql: Dialect, runs: Runs) -> str:
    return _page(sql, runs("durable_run_cause"), "failure_cause IS NULL", _BY_CAUSE.format("DESC"))


@ScopedStatement
def next_in_group(sql: Dialect, runs: Runs) -> str:
    """Select the runs after a cursor that have this cause, or have none stored."""
    condition = "COALESCE(failure_cause, %(cause)s) = %(cause)s AND (created_at, id) > (%(created_at)s, %(id)s)"
    return _page(sql, runs("durable_run_trouble"), condition, "created_at, id")


@Statement
def _origins(sql: Dialect) -> str:
    return f"""
        SELECT id, (
            SELECT name FROM durable_checkpoints
            WHERE run_id = run.id AND position = COALESCE(run.failed_position, run.cause_position)), error AS raw_error
        FROM durable_runs run WHERE id {sql.among(sql.texts("run_ids"))}"""


def origins(run_ids: Sequence[str]) -> list[Any]:
    """Select each run's id, the name of the checkpoint at which it failed, and its error as it is stored."""
    return _origins(run_ids=to_json(run_ids))
