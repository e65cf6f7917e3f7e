"""Taking leases on runs that are due."""

import json
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from django.db import Error

from django_durable import conf, hooks, instants, lifecycle
from django_durable.db.dialects import Dialect, to_json
from django_durable.definition import registry
from django_durable.runs import claim_sql, run_sql
from django_durable.runs.hooks import RunHooks
from django_durable.runs.leases import Claim, LastCheckpoint, Lease, Snapshot
from django_durable.runs.periodic_jobs import PeriodicJob
from django_durable.runs.run_model import FORMAT, Run

_BATCH = 200
# The workflows that `lifecycle.workflow_missing` has been sent for.
_missed: set[str] = set()


class Poll(NamedTuple):
    """The runs that one poll claimed, and what it saw coming."""

    claims: list[Claim]
    now: int
    next_due: int | None
    # The highest priority among the runs that were due.
    top_priority: int | None
    # When each periodic job next has work, in the jobs' order.
    job_times: Sequence[int | None]


def poll(
    limit: int,
    queues: Sequence[str] = (),
    *,
    jobs: Sequence[PeriodicJob] = (),
    take_over: bool = True,
    spared: Sequence[str] = (),
    unflushed: bool = False,
) -> Poll:
    """Claim up to `limit` runs that are due and that this process has code for.

    With `take_over` that includes runs whose lease has expired, apart from the `spared`.
    `unflushed` does not wait for the disk. It is only for a caller that is in no transaction.
    """
    asked_at = time.monotonic()
    parameters = _parameters(queues)
    for job in jobs or hooks.of(PeriodicJob):
        parameters.update(job.poll_parameters())
    outlook, rows = claim_sql.poll(
        limit=limit, take_over=take_over, spared=to_json(list(spared)), unflushed=unflushed, **parameters
    )
    now, next_due, top_priority, unserved, *job_times = outlook
    claimed = _claims(rows, parameters["lease"], asked_at)
    if unserved and finds_code_for(name for (name,) in json.loads(unserved)) and not claimed:
        return poll(limit, queues, jobs=jobs, take_over=take_over, spared=spared, unflushed=unflushed)
    return Poll(claimed, now, next_due, top_priority, job_times)


def finds_code_for(workflows: Iterable[str]) -> bool:
    known = len(registry.workflows)
    for name in set(workflows) - _missed:
        _missed.add(name)
        # A fault of the database must not leave these runs unserved until the process restarts.
        if any(isinstance(answer, Error) for _, answer in lifecycle.workflow_missing.send_robust(Run, name=name)):
            _missed.discard(name)
    return len(registry.workflows) > known


def claim_dispatched(run_id: str, position: int, dispatch_id: str) -> list[Claim]:
    terms, asked_at = _parameters(()), time.monotonic()
    rows = claim_sql.claim_dispatched(run_id=run_id, position=position, dispatch_id=dispatch_id, **terms)
    return _claims(rows, terms["lease"], asked_at)


def known_versions() -> str:
    """As JSON, each "name:version" that this process has code for."""
    return to_json([f"{name}:{version}" for name, version in registry.workflows])


def known_names() -> str:
    """As JSON, the names of the workflows that this process has code for."""
    return to_json([name for name, _ in registry.workflows])


def _parameters(queues: Sequence[str]) -> dict[str, Any]:
    return {
        "lease": secrets.token_hex(16),
        "span": instants.span(conf.get().lease),
        "workflows": known_versions(),
        "any_queue": not queues,
        "queues": to_json(list(queues)),
        "format": FORMAT,
    }


def _claims(rows: list[Any], token: str, asked_at: float) -> list[Claim]:
    runs = [_snapshot(row) for row in rows]
    for run in runs:
        if run.crashes or run.rewind_state:
            # The last holder, or a rewind, may have committed after the claim began, and before it had the row.
            run.last = _last(claim_sql.last_checkpoint(run_id=run.run_id)[0][0])
    return [Claim(run, Lease(run.run_id, token, asked_at, asked_at, asked_at, run.crashes)) for run in runs]


def _snapshot(row: Sequence[Any]) -> Snapshot:
    names = _feature_column_names()
    width = len(row) - len(names)
    columns: list[Any] = [*row[: width - 1], _last(row[width - 1]), dict(zip(names, row[width:], strict=True))]
    return Snapshot(*columns)


@cache
def _feature_column_names() -> list[str]:
    return list(claim_sql.feature_columns(Dialect(postgres=True)))


def _last(text: str | None) -> LastCheckpoint | None:
    return LastCheckpoint(*json.loads(text)) if text else None


def renew(leases: Sequence[Lease]) -> None:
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
    """Leave the run as a crash would, but with no wait for the takeover."""
    run_sql.renew([{**lease.fence(), "span": 0}], aware=True)


def snapshot(run_id: str) -> Snapshot | None:
    """The run as it stands, with no lease taken."""
    return next(map(_snapshot, claim_sql.one(run_id=run_id)), None)


def unfinished() -> Iterator[Snapshot]:
    """Every run that has not ended, with no lease taken."""
    after = ""
    while batch := claim_sql.unfinished(after=after, limit=_BATCH):
        after = batch[-1][0]
        while batch:
            yield _snapshot(batch.pop(0))
