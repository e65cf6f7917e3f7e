"""The statements by which a run or a step joins a limit's queue, takes its ticket and releases it.

In the SQL, a `turn` is a ticket, `line` is a queue's id, and an empty `call` is WHOLE_RUN.
"""

from django_durable.db.dialects import Dialect, Statement, unindexed
from django_durable.runs.run_sql import fenced

_QUEUE_COLUMNS = {
    "line": "bigint",
    "name": "text",
    "key": "text",
    "concurrency": "bigint",
    "rate": "bigint",
    "period": "bigint",
}
_JOIN_COLUMNS = {**_QUEUE_COLUMNS, "call": "text", "priority": "bigint", "calls_worker": "boolean"}
_STATE = unindexed("turn.state")


def _ticket_of_call(given: str) -> str:
    """Return the condition that matches the ticket which a call already has.

    A step's taken ticket matches only in the pass that took it.
    """
    return f"""
        turn.run_id = {given}.run_id AND turn.call = {given}.call AND ({_STATE} IN ('waiting', 'admitted')
            OR ({_STATE} = 'taken' AND (turn.call = '' OR turn.lease = {given}.lease)))"""


def _join(sql: Dialect, given: str) -> str:
    """Return an INSERT of a waiting ticket for each given call that has none.

    With "calls_worker", the ticket asks for its queue to be checked at once.
    """
    columns = ", ".join(_QUEUE_COLUMNS)
    return f"""
        INSERT INTO durable_turns ({columns}, run_id, call, priority, state, look_at)
        SELECT {columns}, run_id, call, priority, 'waiting', CASE WHEN calls_worker THEN {sql.now} END FROM {given}
        WHERE (SELECT 1 FROM durable_turns turn WHERE {_ticket_of_call("given")} LIMIT 1) IS NULL RETURNING id"""


@Statement
def join(sql: Dialect) -> str:
    """Add a waiting ticket for each call that has none."""
    return _join(sql, f"({sql.rows(run_id='text', lease='text', **_JOIN_COLUMNS)}) given")


@Statement
def join_fenced(sql: Dialect) -> str:
    """Do as `join` does, but only for the runs that the fence lets through."""
    return f"{fenced(sql, 'given.aware', aware='boolean', **_JOIN_COLUMNS)} {_join(sql, 'fenced given')}"


@Statement
def start(sql: Dialect) -> str:
    """Take the calls' tickets under their passes' leases, unless they are waiting or locked.

    A ticket that was admitted before its queue was paused goes back to waiting, and keeps its place.
    """
    is_paused = f"""(state = 'admitted' AND (
        SELECT 1 FROM durable_turns pause WHERE pause.line = durable_turns.line AND pause.state = 'pause'
            AND pause.counts_until > {sql.now} LIMIT 1) IS NOT NULL)"""
    expiry = f"{sql.now} + %(span)s"
    counted = f"CASE WHEN state = 'admitted' THEN {sql.now} + period + %(margin)s ELSE counts_until END"
    return f"""
        {fenced(sql, "given.aware", aware="boolean", call="text")}, own AS MATERIALIZED (
            SELECT turn.id, fenced.lease FROM fenced CROSS JOIN durable_turns turn
            WHERE {_ticket_of_call("fenced")} AND {_STATE} <> 'waiting' {sql.lock("turn", skip=True)})
        UPDATE durable_turns SET
            state = CASE WHEN {is_paused} THEN 'waiting' ELSE 'taken' END,
            lease = CASE WHEN NOT {is_paused} THEN own.lease END,
            counts_until = CASE WHEN NOT {is_paused} THEN {counted} END,
            expires_at = {expiry},
            look_at = CASE WHEN {counted} < {expiry} THEN {counted} ELSE {expiry} END
        FROM own WHERE durable_turns.id = own.id RETURNING run_id, call, state"""


@Statement
def state_of(sql: Dialect) -> str:
    """Select the state of each call's ticket."""
    return f"""
        SELECT turn.state FROM ({sql.rows(run_id="text", lease="text", call="text")}) given
        CROSS JOIN durable_turns turn WHERE {_ticket_of_call("given")}"""


@Statement
def admitted_calls(sql: Dialect) -> str:
    """Select the calls of a run whose tickets are admitted, oldest first."""
    return f"SELECT call FROM durable_turns turn WHERE run_id = %(run_id)s AND {_STATE} = 'admitted' ORDER BY id"


def _in_use(sql: Dialect, *, skip: bool, **columns: str) -> str:
    """Return a WITH clause that locks the tickets of the given leases.

    The run's lease is not checked, because the run may have been cancelled.
    """
    same_call = "AND (turn.call = given.call OR (turn.call = 'outlived' AND given.call = ''))"
    return f"""
        WITH own AS MATERIALIZED (
            SELECT turn.id, given.* FROM ({sql.rows(run_id="text", lease="text", **columns)}) given
            CROSS JOIN durable_turns turn WHERE turn.run_id = given.run_id AND turn.lease = given.lease
            {same_call if "call" in columns else ""} {sql.lock("turn", skip=skip)})"""


def _leave(*, skip: bool) -> Statement:
    """Return the statement that releases tickets. With `skip`, it skips the tickets that are locked.

    A step's ticket becomes "spent", and a whole-run ticket only loses its lease. Each returned row has the run, the
    call, and whether another ticket is waiting in the queue.
    """
    return Statement(
        lambda sql: (
            f"""
            {_in_use(sql, skip=skip, call="text", ago="bigint")}
            UPDATE durable_turns SET
                state = CASE WHEN own.call = '' THEN state ELSE 'spent' END, lease = NULL, look_at = {sql.now},
                counts_until = COALESCE({sql.now} - own.ago + period, counts_until)
            FROM own WHERE durable_turns.id = own.id
            RETURNING durable_turns.run_id, durable_turns.call, (
                SELECT 1 FROM durable_turns other WHERE other.line = durable_turns.line AND other.state = 'waiting'
                ORDER BY other.priority DESC, other.id LIMIT 1)"""
        )
    )


leave = _leave(skip=True)
leave_when_unlocked = _leave(skip=False)


@Statement
def renew(sql: Dialect) -> str:
    """Extend the expiry of the tickets that these leases are using."""
    return f"""
        {_in_use(sql, skip=True, span="bigint")}
        UPDATE durable_turns SET expires_at = {sql.now} + own.span
        FROM own WHERE durable_turns.id = own.id RETURNING durable_turns.id"""


@Statement
def drop(sql: Dialect) -> str:
    """Mark as spent the tickets of these runs and calls, other than those that a step has taken."""
    return f"""
        UPDATE durable_turns AS turn SET
            state = 'spent', lease = NULL, look_at = {sql.now},
            counts_until = CASE WHEN state = 'taken' THEN counts_until END
        WHERE run_id {sql.among(sql.texts("run_ids"))} AND call IN ({sql.texts("calls")})
            AND ({_STATE} IN ('waiting', 'admitted') OR ({_STATE} = 'taken' AND call = '')) RETURNING id"""


def of_claimed_run(sql: Dialect) -> str:
    """Return a subquery for the claim: as JSON, the call and the state of each of the run's tickets."""
    return f"""(
        SELECT {sql.as_json("call, state")} FROM durable_turns
        WHERE run_id = durable_runs.id AND {unindexed("state")} <> 'spent')"""
