"""Finds the runs that a process can take, at no cost for those that it cannot.

A lane is the runs that are alike in queue, workflow, version, format and priority. The index `durable_run_lane` has
each lane's runs in the order of their times, so one probe finds a lane and its earliest run, however long it is.
"""

from django_durable import bounds
from django_durable.db.dialects import Dialect

COLUMNS = ("queue", "workflow", "version", "format", "priority")
# `due_at` as that index spells it. Given the plain column, the planner may walk through every lane's runs instead.
DUE = "COALESCE(due_at, -1)"


def _in_queues(sql: Dialect, row: str) -> str:
    return f"({sql.opaque('any_queue', 'boolean')} OR {row}.queue IN ({sql.texts('queues')}))"


def is_served(sql: Dialect, row: str) -> str:
    has_code = f"{row}.workflow || ':' || {row}.version IN ({sql.texts('workflows')})"
    return f"({_in_queues(sql, row)} AND {has_code} AND {row}.format <= %(format)s)"


def lanes(sql: Dialect, *, every: bool = False) -> str:
    """For WITH RECURSIVE: each lane in use, its earliest time, and whether this process serves it, or `every` one."""
    lane = ", ".join(COLUMNS)
    served = "true" if every else is_served(sql, "found")
    found = f"{', '.join(f'found.{each}' for each in COLUMNS)}, found.due_at, {served}"
    # A lane that is not served takes its other priorities with it.
    priority = f"CASE WHEN lanes.served THEN lanes.priority + 1 ELSE {bounds.PRIORITY + 1} END"
    # SQLite seeks by all of a row's values only if they have no type of their own, which a plus takes away.
    own = [f"{'' if sql.postgres else '+'}lanes.{each}" for each in COLUMNS[:-1]]
    if not every:
        # From another queue it goes straight to the next of its own, however many lie between.
        names = f"WITH own(name) AS ({sql.texts('queues')})"
        stays = f"CASE WHEN {_in_queues(sql, 'lanes')} THEN"
        own[0] = f"{stays} lanes.queue ELSE ({names} SELECT min(name) FROM own WHERE name > lanes.queue) END"
        own[1] = f"{stays} lanes.workflow ELSE '' END"
    beyond = f"({lane}) >= ({', '.join(own)}, {priority})"

    def first(columns: str, where: str) -> str:
        return f"SELECT {columns} FROM durable_runs WHERE {DUE} >= 0 AND {where} ORDER BY {lane}, {DUE} LIMIT 1"

    if sql.postgres:
        following = f"LATERAL ({first(f'{lane}, due_at', beyond)}) found"
    else:
        following = f"durable_runs found ON found.rowid = ({first('rowid', beyond)})"
    start = first(f"{lane}, due_at", "queue >= ''")
    return f"""
        lanes({lane}, head, served) AS (
            SELECT {found} FROM ({start}) found
            UNION ALL SELECT {found} FROM lanes CROSS JOIN {following})"""


def due(sql: Dialect) -> str:
    """The ids of the runs to take, lane by lane: the highest priority first, then the one that has waited longest.

    There is no ORDER BY on the whole, which would read and lock them all. The nested loops give that order lazily.
    """
    ready = f"""(
        SELECT * FROM lanes WHERE served AND head <= {sql.now}
        ORDER BY priority DESC, head LIMIT 1000) lane"""
    takeable = f"""
        {" AND ".join(f"due.{each} = lane.{each}" for each in COLUMNS)} AND {DUE} >= 0 AND {DUE} <= {sql.now}
        AND CASE WHEN status <> 'running' THEN true
            ELSE {sql.opaque("take_over", "boolean")} AND id NOT IN ({sql.texts("spared")}) END"""
    if not sql.postgres:
        return f"SELECT id FROM {ready} CROSS JOIN durable_runs due INDEXED BY durable_run_lane WHERE {takeable}"
    return f"""
        SELECT id FROM {ready}, LATERAL (
            SELECT id FROM durable_runs due WHERE {takeable} ORDER BY {DUE} LIMIT 1000
            {sql.lock("due", skip=True)}) taken"""


def top_priority(sql: Dialect) -> str:
    return f"(SELECT max(priority) FROM lanes WHERE served AND head <= {sql.now})"


def unserved(sql: Dialect) -> str:
    """As JSON, the workflows that have runs in this process's queues which it cannot take."""
    return f"(SELECT {sql.as_json('workflow')} FROM lanes WHERE NOT served AND {_in_queues(sql, 'lanes')})"
