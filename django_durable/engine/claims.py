"""Taking leases on runs that are due."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django_durable import conf, instants
from django_durable.db import run_sql
from django_durable.db.dialects import to_json
from django_durable.definition import registry
from django_durable.engine import history
from django_durable.engine.history import Entry

# Histories up to this long are fetched together, in one query for the whole claim.
_SHORT_HISTORY = 32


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
    lease: str = ""
    history: list[Entry] | None = None
    # On the monotonic clock: when the lease was last known to be held, and since when its row is awaited.
    confirmed_at: float = 0
    stalled_since: float | None = None

    @property
    def length(self) -> int:
        return int(self.last.partition(":")[0]) if self.last else 0

    def derive(self, position: int) -> str:
        """A name that is the same on every pass, and that no other run or generation will ever have."""
        return f"{self.generation}-{position}"

    def renewal(self) -> run_sql.Row:
        return {"run_id": self.run_id, "lease": self.lease, "span": instants.span(conf.get().lease)}


def claim_due(limit: int, queues: Sequence[str] = (), *, take_over: bool = True) -> list[Claim]:
    return _claim(run_sql.claim_due, queues, take_over=take_over, limit=limit)


def claim_dispatched(run_id: str, position: int, ticket: str) -> list[Claim]:
    return _claim(run_sql.claim_dispatched, (), take_over=False, run_id=run_id, position=position, ticket=ticket)


def _claim(statement: Any, queues: Sequence[str], **parameters: Any) -> list[Claim]:
    lease, asked_at = secrets.token_hex(16), time.monotonic()
    rows = statement(
        lease=lease,
        span=instants.span(conf.get().lease),
        workflows=to_json([f"{name}:{version}" for name, version in registry.workflows]),
        any_queue=not queues,
        queues=to_json(list(queues)),
        **parameters,
    )
    claims = [Claim(*row) for row in rows]
    for claim in claims:
        claim.lease, claim.confirmed_at = lease, asked_at
    return claims


def prefetch(claims: Sequence[Claim]) -> None:
    short = [claim for claim in claims if 0 < claim.length <= _SHORT_HISTORY and not is_fanned_out(claim)]
    histories = history.load(claim.run_id for claim in short)
    for claim in short:
        claim.history = histories[claim.run_id]


def is_fanned_out(claim: Claim) -> bool:
    return claim.last is not None and claim.last.endswith(":map:waiting")
