"""The SQL that finds when run-time schedules next fire, and advances them."""

from django_durable.db.dialects import Dialect, Statement
from django_durable.db.distinct import distinct_values


def _next_of_each(sql: Dialect) -> str:
    """Select the first firing time after `schedules_after`, for each of the `workflow_names` that has schedules.

    The recursion skips along the index from one workflow to the next, so the number of schedules does not matter.
    """
    timed = "FROM durable_timetable WHERE next_at IS NOT NULL"
    after = sql.opaque("schedules_after", "bigint")
    return f"""
        WITH RECURSIVE hops(name) AS (
            SELECT (SELECT workflow {timed} AND workflow > '' ORDER BY workflow LIMIT 1) UNION ALL
            SELECT (SELECT workflow {timed} AND workflow > name ORDER BY workflow LIMIT 1)
            FROM hops WHERE name IS NOT NULL)
        SELECT name, (
            SELECT next_at {timed} AND workflow = name AND next_at > {after} ORDER BY next_at LIMIT 1
        ) AS moment
        FROM hops WHERE name IS NOT NULL AND name IN ({sql.texts("workflow_names")})"""


def next_time(sql: Dialect) -> str:
    """Return an SQL expression for the earliest of the workflows' next firing times, for a worker's poll."""
    return f"(SELECT min(moment) FROM ({_next_of_each(sql)}) coming)"


@Statement
def next_of_each(sql: Dialect) -> str:
    return f"SELECT name, moment FROM ({_next_of_each(sql)}) coming"


@Statement
def advance(sql: Dialect) -> str:
    """Store each schedule's next time, last run, skip count, `missed_until` and error, from `rows`."""
    given = sql.rows(id="text", next_at="bigint", run_id="text", skipped="bigint", missed_until="bigint", error="text")
    return f"""
        UPDATE durable_timetable
        SET next_at = given.next_at, last_run_id = NULLIF(given.run_id, ''), skipped = given.skipped,
            missed_until = given.missed_until, error = given.error
        FROM ({given}) given WHERE durable_timetable.id = given.id RETURNING 1"""


# Selects each workflow that has a run-time schedule which is not paused.
active_workflows = distinct_values("durable_timetable", "workflow", "next_at IS NOT NULL")
