"""The changes that end a pass or a run: storing an outcome, cancelling, and continue_as_new."""

from collections.abc import Sequence
from dataclasses import dataclass

from django.db import OperationalError
from django.db.models import Case, F, Value, When
from django.db.models.functions import Coalesce

from django_durable import db, hooks
from django_durable.db import drivers
from django_durable.db.fields import InstantField
from django_durable.definition.definitions import Definition
from django_durable.errors import RunNotFoundError
from django_durable.payloads import Encoded
from django_durable.runs import actors, notices, past_tokens, run_sql, store
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.failure_causes import cause_of
from django_durable.runs.hooks import RunHooks, in_use_by
from django_durable.runs.leases import Claim, Lease, Snapshot
from django_durable.runs.run_model import ENDED, FORMAT, Run
from django_durable.runs.undo import Undo

_DEADLOCK_SQLSTATE = "40P01"
_CANCEL_RETRIES = 4


@dataclass(slots=True, kw_only=True)
class NextState:
    """What a run becomes when its lease is given up."""

    # If None, nothing is stored.
    status: str | None
    result: Encoded | None = None
    error: str = ""
    # If None, it is worked out from the text of the error.
    failure_cause: str | None = None
    due_at: int | None = None
    due_in: int | None = None
    failed_passes: int = 0
    failed_position: int | None = None
    cause_position: int | None = None
    suspended_after: int | None = None
    # For continue_as_new: the workflow and the input with which the run starts again.
    continuation: tuple[Definition, Encoded] | None = None

    def row(self, lease: Lease) -> run_sql.Row:
        """Return the parameters for `run_sql.finish`."""
        row = {
            **lease.fence(),
            "status": self.status,
            "result": self.result,
            "error": self.error,
            "wake_at": self.due_at,
            "due_in": self.due_in,
            "failed_passes": self.failed_passes,
            "failed_position": self.failed_position,
            "cause_position": self.cause_position,
            "suspended_after": self.suspended_after,
        }
        if self.error:
            row["failure_cause"] = self.failure_cause or cause_of(self.error).digest
        return row


def can_share_commit(claim: Claim, state: NextState, *, has_open: bool) -> bool:
    """Return whether `finish` would write only the run's row, so that the write can share a commit with other runs."""
    needs_cleanup = state.status in ENDED and (claim.run.parent_id or has_open)
    return not (state.continuation or needs_cleanup)


def finish(claim: Claim, state: NextState, *, has_open: bool = False) -> None:
    """Store the run's next state and give up its lease.

    Unless `can_share_commit` is true, the caller must have locked the run's row. `has_open` means that the pass may
    have left a wait open.
    """
    run = claim.run
    run_sql.finish([state.row(claim.lease)], aware=True)
    if state.continuation:
        _continue_as_new(run, *state.continuation)
    elif state.status in ENDED:
        if has_open:
            _close_waits([run.run_id], db.now(), in_use_by([run.run_id]))
        for each in hooks.of(RunHooks):
            each.on_end(run, state.status)


def after_finish(claim: Claim, state: NextState) -> None:
    """Send the lifecycle signal for a state that has been committed, or notify workers if the run is pending again."""
    is_newly_blocked = state.status == "blocked" and not claim.run.was_blocked
    if state.status in ENDED or is_newly_blocked:
        notices.after_pass(claim.run, str(state.status), state.result, state.error)
    elif state.status == "pending" and (state.due_in is not None or state.due_at is not None):
        db.notify()


def _close_waits(run_ids: Sequence[str], now: int, run_hooks: Sequence[RunHooks], *, keep_undo: bool = False) -> None:
    """Cancel the runs' open checkpoints, except undo steps if `keep_undo`, and call the features' `on_close`."""
    checkpoints = Checkpoint.unscoped.filter(run__in=run_ids).open()
    if keep_undo:
        checkpoints = checkpoints.exclude(kind="undo")
    checkpoints.update(status="cancelled", ended_at=now)
    for each in run_hooks:
        each.on_close(run_ids)


def cancel(run_id: str, undo: Undo) -> bool:
    """Cancel a run and its children, retrying after a deadlock. Return False if the run had already ended."""
    for _ in range(_CANCEL_RETRIES):
        try:
            return _cancel(run_id, undo)
        except OperationalError as error:
            # Retry after a deadlock. Users' transactions may lock related runs in any order, and this rollback has let
            # the other transaction go on.
            if drivers.sqlstate(error) != _DEADLOCK_SQLSTATE:
                raise
        except RunNotFoundError:
            # Retry if the run exists after all: a restart replaced the row while this call waited for its lock.
            if not Run.unscoped.filter(pk=run_id).exists():
                raise
    return _cancel(run_id, undo)


def _cancel(run_id: str, undo: Undo) -> bool:
    """Make one attempt at `cancel`, in its own transaction."""
    with db.transaction():
        run = Run.unscoped.locked().named(run_id)
        if run.has_ended:
            return False
        (entry_id,) = actors.record("cancel", [run.pk])
        with actors.cancelling_for(entry_id):
            stop_locked(run, undo)
    return True


def stop_locked(run: Run, undo: Undo, *, error: str = "") -> None:
    """Cancel a locked, unfinished run and its descendants. With `error`, the run itself fails if it ends at once."""
    run_hooks = in_use_by([run.pk])
    _cancel_locked([run.pk], undo, run_hooks, error)
    for each in run_hooks:
        each.on_cancel_request(run, undo)


def cancel_locked(run_ids: Sequence[str], undo: Undo) -> None:
    """Cancel unfinished runs whose rows the caller has locked. Their relatives are not cancelled."""
    _cancel_locked(run_ids, undo, in_use_by(run_ids))


def _cancel_locked(run_ids: Sequence[str], undo: Undo, run_hooks: Sequence[RunHooks], error: str = "") -> None:
    """Mark the runs that `undo` selects as cancelling, so that a pass runs their undo steps. End the others now."""
    now = db.now()
    undoing = undo.select(run_ids)
    if undoing:
        # A running pass keeps its lease, so that its current step is still recorded.
        Run.unscoped.filter(pk__in=undoing).update(
            cancelling=True,
            status=Case(When(status="running", then=F("status")), default=Value("pending")),
            due_at=Case(When(status="running", then=F("due_at")), default=Value(now), output_field=InstantField()),
        )
        db.notify()
        _close_waits(undoing, now, run_hooks, keep_undo=True)
    ending = sorted(set(run_ids).difference(undoing))
    if ending:
        status = "failed" if error else "cancelled"
        cause = cause_of(error).digest if error else None
        Run.unscoped.filter(pk__in=ending).update(
            status=status, lease=None, due_at=None, ended_at=now, error=error, failure_cause=cause
        )
        for each in run_hooks:
            each.on_cancel(ending, now)
        notices.after_cancel(ending)
        _close_waits(ending, now, run_hooks)


def _continue_as_new(run: Snapshot, workflow: Definition, input: Encoded) -> None:
    """Delete the run's history, and give the run a new input and a new generation."""
    Run.unscoped.filter(pk=run.run_id).update(
        version=workflow.version,
        queue=Case(When(keeps_queue=True, then=F("queue")), default=Value(workflow.queue)),
        input=input,
        first_generation=Coalesce("first_generation", "generation"),
        generation=store.new_generation(),
        patches=None,
        suspended_after=None,
        has_undo=None,
        format=FORMAT,
    )
    history = Checkpoint.unscoped.filter(run=run.run_id)
    past_tokens.keep(run.run_id, history)
    history.delete()
    for each in in_use_by([run.run_id]):
        each.on_continue_as_new(run)
