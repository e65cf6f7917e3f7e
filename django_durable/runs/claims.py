"""Taking leases on runs that are due."""

import json
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

from django.db import Error

from django_durable import conf, hooks, instants, lifecycle
from django_durable.db import columns
from django_durable.db.dialects import Dialect, to_json
from django_durable.db.encryption import UnreadableValueError
from django_durable.definition import registry
from django_durable.log import logger
from django_durable.payloads import stored
from django_durable.runs import claim_sql, run_sql
from django_durable.runs.hooks import RunHooks
from django_durable.runs.leases import Claim, LastCheckpoint, Lease, Snapshot
from django_durable.runs.periodic_jobs import PeriodicJob
from django_durable.runs.run_model import FORMAT, Run

_BATCH = 200
# The workflows for which the receivers of `lifecycle.workflow_missing` have returned.
_missed: set[str] = set()
# The workflows that this thread is sending it for. A receiver that looks for one of them must not be called again.
_sending_for: ContextVar[frozenset[str]] = ContextVar("django_durable.sending_for", default=frozenset())
# When to send the signal again for a workflow none of whose inputs could be read, on the monotonic clock.
_unreadable_until: dict[str, float] = {}
_UNREADABLE_RETRY_SECONDS = 60
# If a run's row stays locked through all of these tries, its lease is left to expire by itself.
_EXPIRE_TRIES = 20
_EXPIRE_PAUSE_SECONDS = 0.02


class Poll(NamedTuple):
    """The runs that one poll claimed, and when there will be more work."""

    claims: list[Claim]
    now: int
    next_due: int | None
    # Whether any run that this process serves was due, before the claims.
    is_any_due: bool
    # When each periodic job next has work, in the jobs' order.
    job_times: Sequence[int | None]


def poll(
    limit: int,
    queues: Sequence[str] = (),
    *,
    jobs: Sequence[PeriodicJob] = (),
    take_over: bool = True,
    take_over_until: int = 2**62,
    spared: Sequence[str] = (),
    passed_over: Sequence[str] = (),
    unflushed: bool = False,
) -> Poll:
    """Claim up to `limit` runs that are due and that this process has code for, except those in `passed_over`.

    With `take_over`, that includes runs whose lease has expired, except those whose ids are in `spared`, and unless
    the clock has jumped past `take_over_until`. With `unflushed`, the commit does not wait for the disk; use it only
    outside a transaction.
    """
    asked_at = time.monotonic()
    parameters = {**_parameters(queues), "take_over_until": take_over_until, "passed_over": to_json(list(passed_over))}
    for job in jobs or hooks.of(PeriodicJob):
        parameters.update(job.poll_parameters())
    poll_status, rows = claim_sql.poll(
        limit=limit, take_over=take_over, spared=to_json(list(spared)), unflushed=unflushed, **parameters
    )
    now, next_due, is_any_due, unserved, *job_times = poll_status
    claimed = _claims(rows, parameters["lease"], asked_at)
    has_new_code = unserved and load_missing_workflows(name for (name,) in json.loads(unserved))
    if has_new_code and not claimed:
        return poll(
            limit,
            queues,
            jobs=jobs,
            take_over=take_over,
            take_over_until=take_over_until,
            spared=spared,
            passed_over=passed_over,
            unflushed=unflushed,
        )
    return Poll(claimed, now, next_due, bool(is_any_due), job_times)


def load_missing_workflows(workflows: Iterable[str], run: Snapshot | None = None) -> bool:
    """Send `workflow_missing` once for each of these workflows. Return whether a receiver registered a workflow.

    Given one of its runs, such as one from an export, this makes no query.
    """
    known = len(registry.workflows)
    for name in set(workflows) - _missed - _sending_for.get():
        if _unreadable_until.get(name, 0) > time.monotonic():
            continue
        responses = _send_missing(name, run)
        # Not before the receivers have returned, or another thread would conclude that there is no such workflow.
        _missed.add(name)
        for _, response in responses:
            # Ask again later. Otherwise the runs would be unserved until the process restarts.
            if isinstance(response, Error | UnreadableValueError):
                _missed.discard(name)
            if isinstance(response, columns.READ_ERRORS):
                logger.error("The runs of %r wait, since their inputs cannot be read: %s", name, response)
                _unreadable_until[name] = time.monotonic() + _UNREADABLE_RETRY_SECONDS
    return len(registry.workflows) > known


def _send_missing(name: str, run: Snapshot | None) -> list[tuple[Any, Any]]:
    """Send `workflow_missing`, and return each receiver with its response or exception."""
    token = _sending_for.set(_sending_for.get() | {name})
    try:
        return lifecycle.workflow_missing.send_robust(Run, name=name, get_input=partial(_an_input, name, run))
    finally:
        _sending_for.reset(token)


def _an_input(workflow: str, run: Snapshot | None) -> Any:
    """Return the input of the run, or else of the workflow's newest run that can be read, as plain JSON."""
    if run and run.input:
        return stored.loads(columns.from_column(run.input))
    newest = Run.unscoped.filter(workflow=workflow).order_by("-created_at")[:_BATCH]
    failure = None
    for run_id in newest.values_list("pk", flat=True):
        try:
            return stored.loads(Run.unscoped.encoded_input(run_id))
        except columns.READ_ERRORS as error:
            failure = error
    if failure:
        raise failure
    return None


def claim_dispatched(run_id: str, position: int, dispatch_id: str) -> list[Claim]:
    """Claim the run of a step that was sent to a cluster. Return an empty list if the run cannot be claimed for it."""
    parameters = _parameters(())
    asked_at = time.monotonic()
    rows = claim_sql.claim_dispatched(run_id=run_id, position=position, dispatch_id=dispatch_id, **parameters)
    return _claims(rows, parameters["lease"], asked_at)


def known_versions() -> str:
    """Return a JSON list of each "name:version" that this process has code for."""
    return to_json([f"{name}:{version}" for name, version in registry.workflows])


def known_names() -> str:
    """Return a JSON list of the names of the workflows that this process has code for."""
    return to_json([name for name, _ in registry.workflows])


def _parameters(queues: Sequence[str]) -> dict[str, Any]:
    """Return the SQL parameters that every claim needs, including a new lease token."""
    return {
        "lease": secrets.token_hex(16),
        "span": instants.span(conf.get().lease),
        "workflows": known_versions(),
        "any_queue": not queues,
        "queues": to_json(list(queues)),
        "format": FORMAT,
    }


def _claims(rows: list[Any], token: str, asked_at: float) -> list[Claim]:
    """Build a `Claim` from each row that a claim statement returned."""
    runs = [_snapshot(row) for row in rows]
    for run in runs:
        if run.crashes or run.rewind_state:
            # Read the last checkpoint again. The previous lease holder, or a rewind, may have committed after the
            # claim's statement began and before that statement locked the row.
            run.last = _parse_last_checkpoint(claim_sql.last_checkpoint(run_id=run.run_id)[0][0])
    return [Claim(run, Lease(run.run_id, token, asked_at, asked_at, asked_at, run.crashes)) for run in runs]


def _snapshot(row: Sequence[Any]) -> Snapshot:
    """Build a `Snapshot` from a row: the kernel's columns, which end with the last checkpoint, then the features'."""
    names = _feature_column_names()
    width = len(row) - len(names)
    last_checkpoint = _parse_last_checkpoint(row[width - 1])
    feature_columns = dict(zip(names, row[width:], strict=True))
    columns: list[Any] = [*row[: width - 1], last_checkpoint, feature_columns]
    return Snapshot(*columns)


@cache
def _feature_column_names() -> list[str]:
    return list(claim_sql.feature_columns(Dialect(postgres=True)))


def _parse_last_checkpoint(text: str | None) -> LastCheckpoint | None:
    return LastCheckpoint(*json.loads(text)) if text else None


def renew(leases: Sequence[Lease]) -> None:
    """Extend the leases, and set `renewed_at` on each one that was extended."""
    asked_at = time.monotonic()
    renewed = run_sql.renew([lease.renewal() for lease in leases], aware=True)
    for lease in leases:
        if lease.run_id in renewed:
            lease.renewed_at = asked_at
    renew_features(leases)


def renew_features(leases: Sequence[Lease]) -> None:
    """Renew what features hold for the passes with these leases."""
    for each in hooks.of(RunHooks):
        each.on_renew(leases)


def expire(lease: Lease) -> None:
    """Make the lease expire now. The run is left as after a crash, but can be taken over at once."""
    # The write skips a locked row, and a heartbeat locks the row for a moment.
    for _ in range(_EXPIRE_TRIES):
        if run_sql.expire([lease.fence()], aware=True) or not run_sql.holds(**lease.fence()):
            return
        time.sleep(_EXPIRE_PAUSE_SECONDS)


def snapshot(run_id: str) -> Snapshot | None:
    """Return the run's current state without taking a lease, or None if there is no such run."""
    return next(map(_snapshot, claim_sql.one(run_id=run_id)), None)


def unfinished() -> Iterator[Snapshot]:
    """Yield a snapshot of every run that has not ended, without taking leases."""
    after = ""
    while batch := claim_sql.unfinished(after=after, limit=_BATCH):
        after = batch[-1][0]
        while batch:
            yield _snapshot(batch.pop(0))
