"""The statements behind the Overview. Each reads a bounded stretch of an index that is made for it."""

from django_durable import instants
from django_durable.db.dialects import Dialect, Statement
from django_durable.features.limits.admission_sql import slots_in_use
from django_durable.runs import lane_sql

HOUR = 3600 * instants.SECOND
# As the index `durable_run_trouble` spells it.
_TROUBLED = "status IN ('blocked', 'failed') AND excused IS NULL"


def _runs(sql: Dialect, index: str) -> str:
    return "durable_runs run" if sql.postgres else f"durable_runs run INDEXED BY {index}"


@Statement
def due_lanes(sql: Dialect) -> str:
    """Each lane that has runs due: its earliest time, and how many they are, up to `limit`."""
    same = " AND ".join(f"run.{each} = lanes.{each}" for each in lane_sql.COLUMNS)
    return f"""
        SELECT * FROM (
            WITH RECURSIVE {lane_sql.lanes(sql, every=True)}
            SELECT queue, workflow, version, format, head, (
                SELECT count(*) FROM (
                    SELECT 1 FROM {_runs(sql, "durable_run_lane")}
                    WHERE {same} AND {lane_sql.DUE} >= 0 AND {lane_sql.DUE} <= %(moment)s
                    ORDER BY {lane_sql.DUE} LIMIT %(limit)s) counted) AS due
            FROM lanes WHERE head <= %(moment)s) found"""


@Statement
def endings(sql: Dialect) -> str:
    """By hour and status, the latest `limit` runs that ended after `since` and up to `until`."""
    return f"""
        SELECT ended_at / {HOUR}, status, count(*) FROM (
            SELECT ended_at, status FROM {_runs(sql, "durable_run_ended")}
            WHERE ended_at > %(since)s AND ended_at <= %(until)s ORDER BY ended_at DESC LIMIT %(limit)s) latest
        GROUP BY 1, 2"""


@Statement
def nth_ending(sql: Dialect) -> str:
    return f"""
        SELECT ended_at FROM {_runs(sql, "durable_run_ended")}
        WHERE ended_at > %(since)s AND ended_at <= %(until)s ORDER BY ended_at LIMIT 1 OFFSET %(skip)s"""


@Statement
def troubled_workflows(sql: Dialect) -> str:
    """Each workflow that has such runs of one status, and how many, up to `limit`. It hops along the index."""
    rows = f"FROM {_runs(sql, 'durable_run_trouble')} WHERE {_TROUBLED} AND status = %(status)s"
    return f"""
        SELECT * FROM (
            WITH RECURSIVE hops(name) AS (
                SELECT (SELECT workflow {rows} ORDER BY workflow LIMIT 1) UNION ALL
                SELECT (SELECT workflow {rows} AND workflow > hops.name ORDER BY workflow LIMIT 1)
                FROM hops WHERE name IS NOT NULL)
            SELECT name, (
                SELECT count(*) FROM (
                    SELECT 1 {rows} AND workflow = hops.name ORDER BY created_at, id LIMIT %(limit)s) counted) AS runs
            FROM hops WHERE name IS NOT NULL) found"""


@Statement
def open_failures(sql: Dialect) -> str:
    return f"""
        SELECT count(*) FROM (
            SELECT 1 FROM {_runs(sql, "durable_run_trouble")} WHERE {_TROUBLED} AND status = 'failed'
            ORDER BY workflow, created_at, id LIMIT %(limit)s) counted"""


def _troubled(beyond: str, direction: str) -> Statement:
    return Statement(
        lambda sql: (
            f"""
            SELECT created_at, id, ended_at, substr(error, 1, 1000),
                (SELECT name FROM durable_checkpoints
                 WHERE run_id = run.id AND position = COALESCE(run.failed_position, run.cause_position))
            FROM {_runs(sql, "durable_run_trouble")}
            WHERE {_TROUBLED} AND status = %(status)s AND workflow = %(workflow)s {beyond}
            ORDER BY created_at {direction}, id {direction} LIMIT %(limit)s"""
        )
    )


newest_troubled = _troubled("", "DESC")
next_troubled = _troubled("AND (created_at, id) > (%(created_at)s, %(id)s)", "ASC")


@Statement
def lines(sql: Dialect) -> str:
    """Up to `lines` of the limits' lines: the name and key, the slots in use, and those waiting, up to `limit`."""
    own = "FROM durable_turns WHERE line = hops.line"
    return f"""
        SELECT * FROM (
            WITH RECURSIVE hops(line, hop) AS (
                SELECT min(line), 1 FROM durable_turns UNION ALL
                SELECT (SELECT min(line) FROM durable_turns WHERE line > hops.line), hop + 1
                FROM hops WHERE line IS NOT NULL AND hop < %(lines)s)
            SELECT
                (SELECT {sql.json_list("name, key, concurrency")} {own} AND state = 'waiting'
                 ORDER BY priority DESC, id LIMIT 1) AS terms,
                {slots_in_use("hops.line")} AS in_use,
                (SELECT count(*) FROM (
                    SELECT 1 {own} AND state = 'waiting' ORDER BY priority DESC, id LIMIT %(limit)s) counted) AS waiting
            FROM hops WHERE line IS NOT NULL) found"""
