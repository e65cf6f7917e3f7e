"""SQL that finds the runs that a process can claim, without reading those that it cannot.

A lane is the set of runs with the same queue, workflow, version, format and priority. The index `durable_run_lane`
orders each lane's runs by due time, so one index lookup finds a lane and its earliest run, however long the lane is.
"""

from django_durable import bounds
from django_durable.db.dialects import Dialect
from django_durable.runs import pausing

COLUMNS = ("queue", "workflow", "version", "format", "priority")
# `due_at` as the lane index spells it. Given the plain column, the planner may scan every lane's runs instead.
DUE = "COALESCE(due_at, -1)"
# The order in which runs were started under the test kit. See `store.new_generation`.
_START_ORDER = "created_at, COALESCE(first_generation, generation)"


def _in_queues(sql: Dialect, row: str) -> str:
    """Return the condition that `row` is in one of the queues that this process serves."""
    return f"({sql.opaque('any_queue', 'boolean')} OR {row}.queue IN ({sql.texts('queues')}))"


def is_served(sql: Dialect, row: str) -> str:
    """Return the condition that this process serves the queue of `row`, has its code, and knows its format.

    No process serves a run that is paused.
    """
    has_code = f"{row}.workflow || ':' || {row}.version IN ({sql.texts('workflows')})"
    return f"({_in_queues(sql, row)} AND {has_code} AND {row}.format <= %(format)s AND NOT {pausing.is_paused(row)})"


def lanes(sql: Dialect, *, every: bool = False) -> str:
    """Return the `lanes` table for WITH RECURSIVE, which steps through the index from one lane to the next.

    Each row has a lane's columns, its earliest due time as `head`, and whether this process serves the lane. With
    `every`, all lanes count as served.
    """
    lane = ", ".join(COLUMNS)
    served = "true" if every else is_served(sql, "found")
    found = f"{', '.join(f'found.{each}' for each in COLUMNS)}, found.due_at, {served}"
    # After a lane that is not served, skip the lanes that differ from it only in priority.
    priority = f"CASE WHEN lanes.served THEN lanes.priority + 1 ELSE {bounds.PRIORITY + 1} END"
    # SQLite seeks by all the values of a row only if they have no type affinity. A unary plus removes the affinity.
    seek = [f"{'' if sql.postgres else '+'}lanes.{each}" for each in COLUMNS[:-1]]
    if not every:
        # From a queue that this process does not serve, jump to the next one that it does, however many lie between.
        names = f"WITH own(name) AS ({sql.texts('queues')})"
        if_queue_served = f"CASE WHEN {_in_queues(sql, 'lanes')} THEN"
        seek[0] = f"{if_queue_served} lanes.queue ELSE ({names} SELECT min(name) FROM own WHERE name > lanes.queue) END"
        seek[1] = f"{if_queue_served} lanes.workflow ELSE '' END"
    after_this_lane = f"({lane}) >= ({', '.join(seek)}, {priority})"

    def first(columns: str, where: str) -> str:
        return f"SELECT {columns} FROM durable_runs WHERE {DUE} >= 0 AND {where} ORDER BY {lane}, {DUE} LIMIT 1"

    if sql.postgres:
        next_lane = f"LATERAL ({first(f'{lane}, due_at', after_this_lane)}) found"
    else:
        next_lane = f"durable_runs found ON found.rowid = ({first('rowid', after_this_lane)})"
    start = first(f"{lane}, due_at", "queue >= ''")
    return f"""
        lanes({lane}, head, served) AS (
            SELECT {found} FROM ({start}) found
            UNION ALL SELECT {found} FROM lanes CROSS JOIN {next_lane})"""


def due(sql: Dialect, *, in_start_order: bool = False) -> str:
    """Select the ids of the runs to claim, lane by lane: highest priority first, then the lane that has waited longest.

    There is no ORDER BY on the whole query, since that would read and lock every due run. The nested loops give the
    same order lazily.

    With `in_start_order`, a lane's runs that are due at the same instant come in the order in which they were started.
    SQLite's index always gives that order. PostgreSQL's gives the order of the rows on disk, which varies.
    """
    ready = f"""(
        SELECT * FROM lanes WHERE served AND head <= {sql.now}
        ORDER BY priority DESC, head LIMIT 1000) lane"""
    takeable = f"""
        {" AND ".join(f"due.{each} = lane.{each}" for each in COLUMNS)} AND {DUE} >= 0 AND {DUE} <= {sql.now}
        AND CASE WHEN status <> 'running' THEN id NOT IN ({sql.texts("passed_over")})
            ELSE {sql.opaque("take_over", "boolean")} AND {sql.now} < {sql.opaque("take_over_until", "bigint")}
                AND id NOT IN ({sql.texts("spared")}) END"""
    if not sql.postgres:
        return f"SELECT id FROM {ready} CROSS JOIN durable_runs due INDEXED BY durable_run_lane WHERE {takeable}"
    order = f"{DUE}, {_START_ORDER}" if in_start_order else DUE
    return f"""
        SELECT id FROM {ready}, LATERAL (
            SELECT id FROM durable_runs due WHERE {takeable} ORDER BY {order} LIMIT 1000
            {sql.lock("due", skip=True)}) taken"""


def is_any_due(sql: Dialect) -> str:
    """Return the condition that a run which this process serves is due."""
    return f"EXISTS (SELECT 1 FROM lanes WHERE served AND head <= {sql.now})"


def unserved(sql: Dialect) -> str:
    """Return a subquery for the workflows, as JSON, with runs in this process's queues that it cannot claim."""
    lacks_code = f"NOT served AND {_in_queues(sql, 'lanes')} AND NOT {pausing.is_paused('lanes')}"
    return f"(SELECT {sql.as_json('workflow')} FROM lanes WHERE {lacks_code})"
