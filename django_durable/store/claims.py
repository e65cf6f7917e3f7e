"""Taking leases on runs that are due."""

import json
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.db import Error

from django_durable import conf, instants, lifecycle
from django_durable.db import claim_sql, run_sql, turn_sql
from django_durable.db.dialects import to_json
from django_durable.definition import registry
from django_durable.models.run import FORMAT, Run

_BATCH = 200
# The workflows that `lifecycle.workflow_missing` has been sent for.
_missed: set[str] = set()


class LastCheckpoint(NamedTuple):
    position: int
    kind: str
    status: str
    seen: int | None


@dataclass(slots=True)
class Snapshot:
    """A run as it stood when it was read."""

    run_id: str
    workflow: str
    version: int
    format: int
    generation: str
    # None if it was too large to come with the claim.
    input: str | None
    patches: str | None
    suspended_after: int | None
    mended: str | None
    crashes: int
    setbacks: int
    cancelling: bool
    was_blocked: bool
    parent_id: str | None
    captured: str | None
    priority: int
    due_since: int | None
    now: int
    # As JSON, the call and the state of each of its turns at limits.
    turns: str | None
    # As JSON, those of its checkpoints that were few and small enough to come with the claim.
    checkpoints: str | None
    # How many bytes its steps have emitted, this pass's too. None if it has no stream.
    streamed: int | None
    last: LastCheckpoint | None

    @property
    def has_format_3_rules(self) -> bool:
        """Whether it began under the rules of format 3, which `models/run.py` lists."""
        return self.format >= 3

    def derive(self, position: int) -> str:
        """A name that is the same on every pass, and that no other run or generation will ever have."""
        return f"{self.generation}-{position}"


@dataclass(slots=True, eq=False)
class Lease:
    """The right to write to one run, and what its holder knows of it. Times are on the monotonic clock."""

    run_id: str
    token: str
    asked_at: float
    # When it was last known to be held.
    confirmed_at: float
    renewed_at: float
    # The leases on this run that expired since its last new checkpoint.
    crashes: int = 0
    # Since when the pass has been waiting for the run's row.
    stalled_since: float | None = None
    # When the run is due again after this pass; 0 if that is not known.
    due_again_at: float = 0
    # Its pass has asked for a turn at a limit.
    takes_turns: bool = False

    def fence(self) -> run_sql.Row:
        """How every fenced write names this lease."""
        return {"run_id": self.run_id, "lease": self.token}

    def may_have_lapsed(self, since: float) -> bool:
        """An answer that was long on its way says nothing of now: the run may have been taken over meanwhile."""
        now, span = time.monotonic(), conf.get().lease.total_seconds()
        return now - since > span / 10 and now - self.renewed_at > span

    def renewal(self) -> run_sql.Row:
        return {**self.fence(), "span": instants.span(conf.get().lease)}


@dataclass(slots=True, eq=False)
class Claim:
    run: Snapshot
    lease: Lease


class Poll(NamedTuple):
    claims: list[Claim]
    now: int
    next_due: int | None
    has_unrouted: bool
    next_admission: int | None
    next_schedule: int | None
    # Among the runs that were due.
    top_priority: int | None

    @property
    def needs_admission(self) -> bool:
        return self.next_admission is not None and self.next_admission <= self.now


def poll(
    limit: int,
    queues: Sequence[str] = (),
    *,
    take_over: bool = True,
    spared: Sequence[str] = (),
    schedules_after: int = 0,
    unflushed: bool = False,
) -> Poll:
    """Claim up to `limit` runs that are due and that this process has code for, and see what is coming.

    With `take_over` that includes runs whose lease has expired, apart from the `spared`.
    `unflushed` does not wait for the disk. It is only for a caller that is in no transaction.
    """
    terms, asked_at = _terms(queues), time.monotonic()
    terms.update(schedules_after=schedules_after, unflushed=unflushed)
    (*outlook, unserved), rows = claim_sql.poll(limit=limit, take_over=take_over, spared=to_json(list(spared)), **terms)
    claimed = _claims(rows, terms["lease"], asked_at)
    if unserved and finds_code_for(name for (name,) in json.loads(unserved)) and not claimed:
        return poll(
            limit, queues, take_over=take_over, spared=spared, schedules_after=schedules_after, unflushed=unflushed
        )
    return Poll(claimed, *outlook)


def finds_code_for(workflows: Iterable[str]) -> bool:
    known = len(registry.workflows)
    for name in set(workflows) - _missed:
        _missed.add(name)
        # A fault of the database must not leave these runs unserved until the process restarts.
        if any(isinstance(answer, Error) for _, answer in lifecycle.workflow_missing.send_robust(Run, name=name)):
            _missed.discard(name)
    return len(registry.workflows) > known


def claim_dispatched(run_id: str, position: int, ticket: str) -> list[Claim]:
    terms, asked_at = _terms(()), time.monotonic()
    rows = claim_sql.claim_dispatched(run_id=run_id, position=position, ticket=ticket, **terms)
    return _claims(rows, terms["lease"], asked_at)


def known_versions() -> str:
    """As JSON, each "name:version" that this process has code for."""
    return to_json([f"{name}:{version}" for name, version in registry.workflows])


def known_names() -> str:
    """As JSON, the names of the workflows that this process has code for."""
    return to_json([name for name, _ in registry.workflows])


def _terms(queues: Sequence[str]) -> dict[str, Any]:
    return {
        "lease": secrets.token_hex(16),
        "span": instants.span(conf.get().lease),
        "workflows": known_versions(),
        "workflow_names": known_names(),
        "any_queue": not queues,
        "queues": to_json(list(queues)),
        "format": FORMAT,
    }


def _claims(rows: list[Any], token: str, asked_at: float) -> list[Claim]:
    runs = [_snapshot(row) for row in rows]
    for run in runs:
        if run.crashes or run.mended:
            # The last holder, or a rewind, may have committed after the claim began, and before it had the row.
            run.last = _last(claim_sql.last_checkpoint(run_id=run.run_id)[0][0])
            run.streamed = run.streamed or 0
    return [Claim(run, Lease(run.run_id, token, asked_at, asked_at, asked_at, run.crashes)) for run in runs]


def _snapshot(row: Sequence[Any]) -> Snapshot:
    columns: list[Any] = [*row[:-1], _last(row[-1])]
    return Snapshot(*columns)


def _last(text: str | None) -> LastCheckpoint | None:
    return LastCheckpoint(*json.loads(text)) if text else None


def renew(leases: Sequence[Lease]) -> None:
    asked_at = time.monotonic()
    renewed = run_sql.renew([lease.renewal() for lease in leases], aware=True)
    for lease in leases:
        if lease.run_id in renewed:
            lease.renewed_at = asked_at
    renew_turns(leases)


def renew_turns(leases: Sequence[Lease]) -> None:
    if limited := [lease.renewal() for lease in leases if lease.takes_turns]:
        turn_sql.renew(rows=to_json(limited))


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
