"""The SQL behind the Overview. A statement that has a `limit` reads a bounded range of an index."""

from django_durable import instants
from django_durable.db.dialects import Dialect, Statement
from django_durable.db.scoping import Runs, ScopedStatement
from django_durable.features.limits.admission_sql import slots_in_use
from django_durable.runs import lane_sql

HOUR = 3600 * instants.SECOND


@ScopedStatement
def statuses(sql: Dialect, runs: Runs) -> str:
    """Count all the runs of each status."""
    return f"SELECT status, count(*) FROM {runs('durable_run_status')} GROUP BY 1"


@ScopedStatement
def oldest_inputs(sql: Dialect, runs: Runs) -> str:
    """Select the start of the stored input of the `limit` runs that are suspended and started first."""
    return f"""
        SELECT substr(input, 1, 200) FROM {runs("durable_run_status")}
        WHERE status = 'suspended' ORDER BY created_at LIMIT %(limit)s"""


@ScopedStatement
def all_due_lanes(sql: Dialect, runs: Runs) -> str:
    """Select each lane that has due runs, with its earliest due time and the number of those runs."""
    lane = ", ".join(lane_sql.COLUMNS)
    return f"""
        SELECT {lane}, min(due_at), count(*) FROM {runs("durable_run_due")} WHERE due_at <= %(moment)s
        GROUP BY {lane} ORDER BY {lane}"""


@ScopedStatement
def due_lanes(sql: Dialect, runs: Runs) -> str:
    """Select what `all_due_lanes` does, but count only up to `limit` runs of each lane."""
    same = " AND ".join(f"run.{each} = lanes.{each}" for each in lane_sql.COLUMNS)
    return f"""
        SELECT * FROM (
            WITH RECURSIVE {lane_sql.lanes(sql, every=True)}
            SELECT queue, workflow, version, format, priority, (
                SELECT due_at FROM {runs("durable_run_lane")} WHERE {same} AND {lane_sql.DUE} >= 0
                ORDER BY {lane_sql.DUE} LIMIT 1) AS oldest, (
                SELECT count(*) FROM (
                    SELECT 1 FROM {runs("durable_run_lane")}
                    WHERE {same} AND {lane_sql.DUE} >= 0 AND {lane_sql.DUE} <= %(moment)s
                    ORDER BY {lane_sql.DUE} LIMIT %(limit)s) counted) AS due
            FROM lanes WHERE head <= %(moment)s) found
        WHERE due > 0"""


@ScopedStatement
def endings(sql: Dialect, runs: Runs) -> str:
    """Count, by hour and status, the latest `limit` runs that ended after `since` and up to `until`."""
    return f"""
        SELECT ended_at / {HOUR}, status, count(*) FROM (
            SELECT ended_at, status FROM {runs("durable_run_ended")}
            WHERE ended_at > %(since)s AND ended_at <= %(until)s ORDER BY ended_at DESC LIMIT %(limit)s) latest
        GROUP BY 1, 2"""


@ScopedStatement
def nth_ending(sql: Dialect, runs: Runs) -> str:
    """Select the time of the ending that follows the first `skip` endings after `since`, up to `until`."""
    return f"""
        SELECT ended_at FROM {runs("durable_run_ended")}
        WHERE ended_at > %(since)s AND ended_at <= %(until)s ORDER BY ended_at LIMIT 1 OFFSET %(skip)s"""


@Statement
def limit_queues(sql: Dialect) -> str:
    """Select up to `queues` limit queues, each with its id, config, slots in use and number of waiting tickets.

    The config is the JSON list [name, key, concurrency], or NULL if no ticket waits. Tickets are counted up to `limit`.
    """
    own = "FROM durable_turns WHERE line = hops.line"
    return f"""
        SELECT * FROM (
            WITH RECURSIVE hops(line, hop) AS (
                SELECT min(line), 1 FROM durable_turns UNION ALL
                SELECT (SELECT min(line) FROM durable_turns WHERE line > hops.line), hop + 1
                FROM hops WHERE line IS NOT NULL AND hop < %(queues)s)
            SELECT line,
                (SELECT {sql.json_list("name, key, concurrency")} {own} AND state = 'waiting'
                 ORDER BY priority DESC, id LIMIT 1) AS config,
                {slots_in_use("hops.line")} AS in_use,
                (SELECT count(*) FROM (
                    SELECT 1 {own} AND state = 'waiting' ORDER BY priority DESC, id LIMIT %(limit)s) counted) AS waiting
            FROM hops WHERE line IS NOT NULL) found"""
