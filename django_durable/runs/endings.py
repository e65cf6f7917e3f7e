"""How a run leaves a pass, ends, is cancelled or starts afresh."""

from collections.abc import Sequence
from dataclasses import dataclass

from django.db import OperationalError
from django.db.models import Case, F, Value, When
from django.db.models.functions import Coalesce

from django_durable import db, hooks, lifecycle
from django_durable.db import drivers
from django_durable.db.fields import InstantField
from django_durable.definition.definitions import Definition
from django_durable.errors import RunNotFoundError
from django_durable.payloads import Encoded
from django_durable.runs import run_sql, store
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.hooks import RunHooks, in_use_by
from django_durable.runs.leases import Claim, Lease, Snapshot
from django_durable.runs.run_model import ENDED, FORMAT, Run

_DEADLOCK, _DEADLOCKS = "40P01", 4


@dataclass(slots=True, kw_only=True)
class NextState:
    """What a run becomes when its lease is given up."""

    # None stores nothing.
    status: str | None
    result: Encoded | None = None
    error: str = ""
    due_at: int | None = None
    due_in: int | None = None
    failed_passes: int = 0
    failed_position: int | None = None
    cause_position: int | None = None
    suspended_after: int | None = None
    # The workflow and the input with which it starts afresh.
    continuation: tuple[Definition, Encoded] | None = None

    def row(self, lease: Lease) -> run_sql.Row:
        return {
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


def is_one_row(claim: Claim, state: NextState, *, has_open: bool) -> bool:
    """Whether `finish` would write the run's row alone, so that the write can share another's commit."""
    return not (state.continuation or (state.status in ENDED and (claim.run.parent_id or has_open)))


def finish(claim: Claim, state: NextState, *, has_open: bool = False) -> None:
    """Give up the lease. Unless `is_one_row`, the caller holds the run's row. `has_open`: it may have left a wait."""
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
    """Once the state is committed, tell whoever listens."""
    if state.status in ENDED or (state.status == "blocked" and not claim.run.was_blocked):
        _announce([claim.run.run_id], blocked=state.status == "blocked")
    elif state.status == "pending" and state.due_in is not None:
        db.notify()


def _close_waits(run_ids: Sequence[str], now: int, used: Sequence[RunHooks], *, keep_undo: bool = False) -> None:
    checkpoints = Checkpoint.objects.filter(run__in=run_ids).open()
    if keep_undo:
        checkpoints = checkpoints.exclude(kind="undo")
    checkpoints.update(status="cancelled", ended_at=now)
    for each in used:
        each.on_close(run_ids)


def cancel(run_id: str, *, compensate: bool) -> bool:
    """False if the run had ended."""
    for _ in range(_DEADLOCKS):
        try:
            return _cancel(run_id, compensate)
        except OperationalError as error:
            # Users' transactions lock the runs of a family in any order. Rolling back has let that one go on.
            if drivers.sqlstate(error) != _DEADLOCK:
                raise
        except RunNotFoundError:
            # A restart has replaced the row whose lock this was waiting for.
            if not Run.objects.filter(pk=run_id).exists():
                raise
    return _cancel(run_id, compensate)


def _cancel(run_id: str, compensate: bool) -> bool:
    with db.transaction():
        run = Run.objects.locked().named(run_id)
        if run.has_ended:
            return False
        used = in_use_by([run.pk])
        _cancel_locked([run.pk], compensate, used)
        for each in used:
            each.on_cancel_request(run, compensate=compensate)
    return True


def cancel_locked(run_ids: Sequence[str], *, compensate: bool) -> None:
    """Cancel unfinished runs whose rows the caller holds, and not their relatives."""
    _cancel_locked(run_ids, compensate, in_use_by(run_ids))


def _cancel_locked(run_ids: Sequence[str], compensate: bool, used: Sequence[RunHooks]) -> None:
    now = db.now()
    selected = Run.objects.filter(pk__in=run_ids)
    if compensate:
        # A pass in flight keeps its lease, so that its step is recorded.
        selected.update(
            cancelling=True,
            status=Case(When(status="running", then=F("status")), default=Value("pending")),
            due_at=Case(When(status="running", then=F("due_at")), default=Value(now), output_field=InstantField()),
        )
        db.notify()
    else:
        selected.update(status="cancelled", lease=None, due_at=None, ended_at=now, error="")
        for each in used:
            each.on_cancel(run_ids, now)
        _announce(run_ids)
    _close_waits(run_ids, now, used, keep_undo=compensate)


def _continue_as_new(run: Snapshot, workflow: Definition, input: Encoded) -> None:
    Run.objects.filter(pk=run.run_id).update(
        version=workflow.version,
        queue=Case(When(keeps_queue=True, then=F("queue")), default=Value(workflow.queue)),
        input=input,
        first_generation=Coalesce("first_generation", "generation"),
        generation=store.new_generation(),
        patches=None,
        suspended_after=None,
        format=FORMAT,
    )
    Checkpoint.objects.filter(run=run.run_id).delete()
    for each in in_use_by([run.run_id]):
        each.on_continue_as_new(run)


def _announce(run_ids: Sequence[str], *, blocked: bool = False) -> None:
    signal = lifecycle.run_blocked if blocked else lifecycle.run_ended

    def send() -> None:
        for run in Run.objects.filter(pk__in=run_ids):
            # A restart or a repair may have come first.
            if blocked or run.has_ended:
                signal.send_robust(Run, run=run)

    if signal.has_listeners(Run):
        db.connection().on_commit(send, robust=True)
