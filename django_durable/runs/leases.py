"""What a claim gives to a pass: a snapshot of the run, and a lease on it."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from django_durable import conf, instants
from django_durable.runs import run_sql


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
    rewind_state: str | None
    crashes: int
    failed_passes: int
    cancelling: bool
    was_blocked: bool
    parent_id: str | None
    captured: str | None
    priority: int
    due_since: int | None
    now: int
    # As JSON, those of its checkpoints that were few and small enough to come with the claim.
    checkpoints: str | None
    last: LastCheckpoint | None
    # The values of the features' `RunHooks.claim_columns`, by name.
    feature_columns: dict[str, Any]

    @property
    def has_format_3_rules(self) -> bool:
        """Whether it began under the rules of format 3, which `run_model.py` lists."""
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
    has_limit_tickets: bool = False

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
