"""The most frequent statements about runs: insert, record, renew and finish. Each is one round trip."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db.transaction import atomic

from django_durable import conf, instants
from django_durable.db import clock
from django_durable.db.connections import alias, is_postgres, transaction
from django_durable.db.dialects import Dialect, Statement, unindexed
from django_durable.runs import pausing

Row = dict[str, Any]

ENTRY_COLUMNS = (
    "position, kind, name, status, result, error, token, detail, attempts, wake_at, path, seen, began_after, stamp"
)


@Statement
def insert(sql: Dialect) -> str:
    """Insert each given run whose id is not taken. A `held` run gets no due time.

    A deadline's span counts from when the run is due. That of a run which `starts_later` is left to its first pass.
    """
    # A start time in the past counts as now, so that it does not put the run ahead of others.
    not_before = "CAST(%(not_before)s AS bigint)"
    delay = "CAST(%(delay)s AS bigint)"
    due = f"CASE WHEN {not_before} > moment THEN {not_before} ELSE moment + {delay} END"
    deadline = f"CASE WHEN NOT starts_later THEN {due} + CAST(%(deadline_span)s AS bigint) END"
    given = sql.rows(run_id="text", input="text", generation="text", held="boolean", starts_later="boolean")
    # ON CONFLICT alone would wait for any open transaction that has written to the existing run.
    return f"""
        INSERT INTO durable_runs (
            id, workflow, version, queue, status, input, error, generation, subject_type, subject_id, subject_db,
            parent_id, parent_token, due_at, created_at, woken, cancelling, crashes, setbacks, format,
            priority, keeps_queue, captured, tenant, began_with_tenancy, labels_json, deadline_span, deadline_at)
        SELECT run_id, %(workflow)s, %(version)s, %(queue)s, 'pending', input, '', generation,
            %(subject_type)s, %(subject_id)s, %(subject_db)s, %(parent_id)s, %(parent_token)s,
            CASE WHEN NOT held THEN {due} END, moment, false, false, 0, 0, %(format)s, %(priority)s, %(keeps_queue)s,
            %(captured)s, %(tenant)s, CAST(%(began_with_tenancy)s AS boolean), %(labels_json)s,
            CAST(%(deadline_span)s AS bigint), COALESCE(CAST(%(deadline_at)s AS bigint), {deadline})
        FROM ({given}) given,
            (SELECT {sql.now} AS moment) clock
        WHERE (SELECT 1 FROM durable_runs WHERE id = given.run_id) IS NULL
        ON CONFLICT (id) DO NOTHING
        RETURNING id, generation, created_at, due_at, deadline_at"""


@Statement
def history(sql: Dialect) -> str:
    """Select a run's checkpoints from position `since` on."""
    return f"""
        SELECT {ENTRY_COLUMNS} FROM durable_checkpoints
        WHERE run_id = %(run_id)s AND position >= {sql.opaque("since", "integer")} ORDER BY position"""


def _check_lease(sql: Dialect) -> str:
    """Select the run's `cancelling` flag, the time and whether the run is paused, or no row if the lease has gone."""
    columns = f"cancelling, {sql.now}, {pausing.is_paused('run')}"
    return f"SELECT {columns} FROM durable_runs run WHERE id = %(run_id)s AND lease = %(lease)s"


holds = Statement(_check_lease)


@Statement
def lock(sql: Dialect) -> str:
    """Check the lease as `holds` does, and lock the run's row, waiting for it if necessary."""
    return f"{_check_lease(sql)} {sql.lock('run', skip=False)}"


def fenced(sql: Dialect, aware: str, unusual: str = "run.cancelling", /, **columns: str) -> str:
    """Return a WITH clause, `fenced`, of the given rows that may be written, with their runs locked.

    `FencedWrite` says which rows are left out. `columns` has the name and the SQL type of each further column.
    """
    return f"""
        WITH fenced AS MATERIALIZED (
            SELECT given.* FROM ({sql.rows(run_id="text", lease="text", **columns)}) given
            CROSS JOIN durable_runs run
            WHERE run.id = given.run_id AND run.lease = given.lease AND ({aware} OR NOT ({unusual}))
            {sql.lock("run", skip=True)})"""


class FencedWrite:
    """A statement that writes for many runs at once, and only for those whose lease is still held.

    Calling it returns a dict by the ids of the runs that were written. For `finish`, each value says how soon the run
    is due. For `record` and `renew` it is 1 if the run is paused. Otherwise it is None.

    The statement never waits for a lock. It skips a run if the lease does not match or the row is locked. Unless the
    caller passes `aware`, it also skips a run that matches the condition `unusual`, which by default means that the run
    is being cancelled with compensation.
    """

    def __init__(self, write: Callable[[Dialect], str], unusual: str = "run.cancelling", /, **columns: str) -> None:
        self.statement = Statement(lambda sql: f"{fenced(sql, '%(aware)s', unusual, **columns)} {write(sql)}")

    def __call__(self, rows: list[Row], *, aware: bool = False) -> dict[str, int | None]:
        written = self.statement(rows=rows, aware=aware)
        if len(written) == len(rows):
            return dict(written)
        # Count a run as written only if all of its rows were. Another transaction can release the run's lock between
        # two of its rows, and then only the later rows are written.
        missing = Counter(row["run_id"] for row in rows) - Counter(run_id for run_id, _ in written)
        return {run_id: answer for run_id, answer in written if run_id not in missing}


def _record(sql: Dialect) -> str:
    """Insert each checkpoint, or update the one that is at its position."""
    # The WHERE clause lets a checkpoint only move forward. A write that the worker gave up on can still reach the
    # server, after later writes.
    return f"""
        INSERT INTO durable_checkpoints (
            run_id, position, kind, name, status, result, error, token, detail, attempts, wake_at, path, seen,
            began_after, stamp, replaced_by, created_at, ended_at)
        SELECT run_id, position, kind, name, status, result, error, token, detail, attempts, wake_at, path, seen,
            began_after, stamp, '', {sql.now} - took,
            CASE WHEN status NOT IN ('sleeping', 'waiting', 'retrying') THEN {sql.now} END
        FROM fenced WHERE true
        ON CONFLICT (run_id, position) DO UPDATE SET
            status = excluded.status, result = excluded.result, error = excluded.error, token = excluded.token,
            detail = excluded.detail, attempts = excluded.attempts, wake_at = excluded.wake_at,
            seen = excluded.seen, ended_at = excluded.ended_at,
            stamp = COALESCE(excluded.stamp, durable_checkpoints.stamp)
        WHERE durable_checkpoints.attempts <= excluded.attempts
            AND (durable_checkpoints.ended_at IS NULL OR excluded.ended_at IS NOT NULL)
        RETURNING run_id, {pausing.is_run_paused("durable_checkpoints.run_id")}"""


def _finish(sql: Dialect) -> str:
    """Store each run's next state, clear its lease, and work out when it is next due."""
    # This statement checks the buffer after the run's waiters were committed, and the router checks the waiters after a
    # signal was committed. So at least one of the two sees both, and no wake-up is lost.
    return f"""
        UPDATE durable_runs SET
            status = fenced.status, result = fenced.result, error = fenced.error, lease = NULL,
            setbacks = fenced.failed_passes, excused = NULL, failure_cause = fenced.failure_cause,
            failed_position = fenced.failed_position, cause_position = fenced.cause_position,
            suspended_after = COALESCE(fenced.suspended_after, durable_runs.suspended_after),
            suspended_by = CASE WHEN fenced.status = 'suspended' THEN fenced.lease END,
            crashes = CASE WHEN fenced.status = 'pending' THEN crashes ELSE 0 END,
            ended_at = CASE WHEN fenced.status IN ('completed', 'failed', 'cancelled') THEN {sql.now} END,
            due_at = CASE
                WHEN fenced.status = 'suspended' AND (woken OR {any_buffered("durable_runs.id")}) THEN {sql.now}
                ELSE COALESCE(
                    fenced.wake_at, {sql.now} + fenced.due_in,
                    CASE WHEN fenced.status = 'pending' AND woken THEN {sql.now} END) END
        FROM fenced WHERE durable_runs.id = fenced.run_id
        RETURNING id, due_at - {sql.now}"""


def any_buffered(run_id: str) -> str:
    """Return the condition that a signal is buffered on any token that the run waits on."""
    # Scalar subqueries, since the planner may answer EXISTS by hashing the whole table.
    return f"""(
        SELECT 1 FROM durable_signal_waiters own WHERE own.run_id = {run_id} AND (
            SELECT token FROM durable_buffered_signals
            WHERE token >= own.token ORDER BY token LIMIT 1) = own.token
        LIMIT 1) IS NOT NULL"""


def _renew(sql: Dialect) -> str:
    return f"""
        UPDATE durable_runs SET due_at = {sql.now} + fenced.span
        FROM fenced WHERE durable_runs.id = fenced.run_id RETURNING id, {pausing.is_run_paused("durable_runs.id")}"""


def _expire(sql: Dialect) -> str:
    """End the lease now. Its token is replaced, so that a heartbeat which is under way cannot renew it."""
    return f"""
        UPDATE durable_runs SET due_at = {sql.now}, lease = 'expired'
        FROM fenced WHERE durable_runs.id = fenced.run_id RETURNING id, NULL"""


def _note_undo(sql: Dialect) -> str:
    return (
        "UPDATE durable_runs SET has_undo = true FROM fenced WHERE durable_runs.id = fenced.run_id RETURNING id, NULL"
    )


record = FencedWrite(
    _record,
    **dict.fromkeys(("kind", "name", "status", "result", "error", "token", "detail", "path", "stamp"), "text"),
    **dict.fromkeys(("position", "attempts", "wake_at", "seen", "began_after", "took"), "bigint"),
)
finish = FencedWrite(
    _finish,
    "run.cancelling OR (run.restartable AND given.status = 'completed')",
    **dict.fromkeys(("status", "result", "error", "failure_cause"), "text"),
    **dict.fromkeys(("wake_at", "due_in", "failed_passes", "suspended_after"), "bigint"),
    **dict.fromkeys(("failed_position", "cause_position"), "bigint"),
)
renew = FencedWrite(_renew, span="bigint")
expire = FencedWrite(_expire)
note_undo = FencedWrite(_note_undo)


class _LostLeases(FencedWrite):
    """A query for the runs that a fenced write would refuse because of their lease or a cancellation.

    It writes nothing and takes no lock. It is a `FencedWrite` so that it can be submitted and batched like one.
    """

    def __init__(self) -> None:
        self.statement = Statement(
            lambda sql: (
                f"""
                SELECT run_id, NULL FROM ({sql.rows(run_id="text", lease="text", aware="boolean")}) given WHERE (
                    SELECT 1 FROM durable_runs
                    WHERE id = given.run_id AND lease = given.lease AND (given.aware OR NOT cancelling)) IS NULL"""
            )
        )


lost = _LostLeases()


@Statement
def _extend_leases(sql: Dialect) -> str:
    """Extend by `held` every lease that was still valid at `since`."""
    return f"""
        UPDATE durable_runs SET due_at = due_at + %(held)s
        WHERE due_at BETWEEN %(since)s AND %(since)s + %(span)s AND {unindexed("status")} = 'running' RETURNING id"""


@contextmanager
def long_transaction() -> Iterator[bool]:
    """Open a transaction that may last a long time, and yield whether it may have waited to begin.

    On SQLite the transaction blocks every worker's heartbeat, so all leases are extended by the time that it took, even
    if its work is rolled back.
    """
    failure = None
    with transaction():
        if is_postgres():
            yield False
            return
        since = clock.now()
        try:
            with atomic(using=alias()):
                yield True
        except BaseException as error:
            failure = error
        held = clock.now() - since
        span = instants.span(conf.get().lease)
        if held > span // 30:
            _extend_leases(held=held, since=since, span=span)
    if failure:
        raise failure
