"""What a claim gives to a pass: a snapshot of the run, and a lease on it."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from django_durable import conf, instants
from django_durable.runs import run_sql


class LastCheckpoint(NamedTuple):
    """A summary of the checkpoint with the highest position in a run's history."""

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
    # None if the input was too large to be returned with the claim.
    input: str | None
    patches: str | None
    suspended_after: int | None
    suspended_by: str | None
    rewind_state: str | None
    crashes: int
    failed_passes: int
    cancelling: bool
    has_undo: bool | None
    was_blocked: bool
    parent_id: str | None
    captured: str | None
    tenant: str | None
    # Whether the run has labels. `ctx.set_labels()` keeps this up to date.
    has_labels: bool
    priority: int
    due_since: int | None
    now: int
    # As JSON, the checkpoints that were returned with the claim: the first few, without any that has a large result.
    checkpoints: str | None
    last: LastCheckpoint | None
    # The values of the features' `RunHooks.claim_columns`, by name.
    feature_columns: dict[str, Any]

    @property
    def follows_interruption(self) -> bool:
        """Whether an earlier pass may have died or been dropped in the middle of a step."""
        return self.crashes + self.failed_passes > 0

    @property
    def has_format_3_rules(self) -> bool:
        """Whether the run began under the rules of format 3, which `run_model.py` lists."""
        return self.format >= 3

    def derive(self, position: int) -> str:
        """Return a name for the call at `position`.

        It is the same on every pass, and unique to this run and generation.
        """
        return f"{self.generation}-{position}"


@dataclass(slots=True, eq=False)
class Lease:
    """The right to write to one run, and what the holder knows about that right. Times are on the monotonic clock."""

    run_id: str
    token: str
    asked_at: float
    # When the lease was last known to be held, and `is_paused` to be up to date.
    confirmed_at: float
    renewed_at: float
    # How many leases on this run have expired since its last new checkpoint.
    crashes: int = 0
    # When the pass began to wait for the lock on the run's row.
    stalled_since: float | None = None
    # When the run is due again after this pass; 0 if that is not known.
    due_again_at: float = 0
    # The pass has asked for a ticket at a limit.
    has_limit_tickets: bool = False
    # The run's workflow or queue has been paused since the claim.
    is_paused: bool = False

    def fence(self) -> run_sql.Row:
        """Return the parameters with which a fenced write checks that this lease is still held."""
        return {"run_id": self.run_id, "lease": self.token}

    def may_have_lapsed(self, since: float) -> bool:
        """Return whether a check of the lease that began at `since` is too old to trust.

        If the check was slow and the lease has not been renewed in time, another worker may have taken the run over.
        """
        now = time.monotonic()
        span = conf.get().lease.total_seconds()
        return now - since > span / 10 and now - self.renewed_at > span

    def renewal(self) -> run_sql.Row:
        """Return the parameters for `run_sql.renew`."""
        return {**self.fence(), "span": instants.span(conf.get().lease)}


@dataclass(slots=True, eq=False)
class Claim:
    """A claimed run: its snapshot, and the lease on it."""

    run: Snapshot
    lease: Lease
