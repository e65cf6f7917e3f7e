"""Taking leases on runs that are due."""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from django_durable import conf, instants
from django_durable.db import claim_sql, run_sql
from django_durable.db.dialects import to_json
from django_durable.definition import registry
from django_durable.engine import history
from django_durable.engine.history import Entry
from django_durable.models.checkpoint import SETTLED


@dataclass(slots=True, eq=False)
class Claim:
    """A run as it stood when its lease was taken."""

    run_id: str
    workflow: str
    version: int
    generation: str
    # None if it was too large to come with the claim.
    input: str | None
    patches: str | None
    crashes: int
    setbacks: int
    cancelling: bool
    was_blocked: bool
    parent_id: str | None
    now: int
    # "position:kind:status" of the last checkpoint.
    last: str | None
    # As JSON, those of its checkpoints that were few and small enough to come with the claim.
    checkpoints: str | None
    lease: str = ""
    # The rest are on the monotonic clock.
    asked_at: float = 0
    # When the lease was last known to be held.
    confirmed_at: float = 0
    # Since when the pass has been waiting for the run's row.
    stalled_since: float | None = None
    # When the run is due again after this pass; 0 if that is not known.
    due_again_at: float = 0

    @property
    def length(self) -> int:
        return int(self.last.partition(":")[0]) if self.last else 0

    def derive(self, position: int) -> str:
        """A name that is the same on every pass, and that no other run or generation will ever have."""
        return f"{self.generation}-{position}"

    def renewal(self) -> run_sql.Row:
        return {"run_id": self.run_id, "lease": self.lease, "span": instants.span(conf.get().lease)}


class Poll(NamedTuple):
    claims: list[Claim]
    now: int
    next_due: int | None
    has_unrouted: bool


def poll(limit: int, queues: Sequence[str] = (), *, take_over: bool = True) -> Poll:
    """Claim up to `limit` runs that are due and that this process has code for, and see what is coming."""
    terms, asked_at = _terms(queues, take_over), time.monotonic()
    outlook, rows = claim_sql.poll(limit=limit, **terms)
    return Poll(_claims(rows, terms["lease"], asked_at), *outlook)


def claim_dispatched(run_id: str, position: int, ticket: str) -> list[Claim]:
    terms, asked_at = _terms((), False), time.monotonic()
    rows = claim_sql.claim_dispatched(run_id=run_id, position=position, ticket=ticket, **terms)
    return _claims(rows, terms["lease"], asked_at)


def _terms(queues: Sequence[str], take_over: bool) -> dict[str, Any]:
    return {
        "lease": secrets.token_hex(16),
        "span": instants.span(conf.get().lease),
        "workflows": to_json([f"{name}:{version}" for name, version in registry.workflows]),
        "any_queue": not queues,
        "queues": to_json(list(queues)),
        "take_over": take_over,
    }


def _claims(rows: list[Any], lease: str, asked_at: float) -> list[Claim]:
    claims = [Claim(*row) for row in rows]
    for claim in claims:
        claim.lease, claim.asked_at, claim.confirmed_at = lease, asked_at, asked_at
        if claim.crashes:
            # The last holder may have committed a checkpoint after the claim began, and before it had the row.
            claim.last = claim_sql.last_checkpoint(run_id=claim.run_id)[0][0]
    return claims


def history_of(claim: Claim) -> list[Entry]:
    if not claim.last:
        return []
    entries = [Entry(claim.run_id, *row) for row in sorted(json.loads(claim.checkpoints or "[]"))]
    # The claim read these before it had the run's row. A sender, a cancel or the last holder may have written since.
    if len(entries) == claim.length and not (claim.lease and (claim.crashes or claim.cancelling)):
        last = entries[-1]
        if claim.lease and last.status == "sleeping" and last.wake_at is not None and last.wake_at <= claim.now:
            # As the claim has recorded.
            last.status = "completed"
        if last.status in SETTLED or not claim.lease:
            return entries
    return history.load(claim.run_id)


def is_fanned_out(claim: Claim) -> bool:
    return claim.last is not None and claim.last.endswith(":map:waiting")
