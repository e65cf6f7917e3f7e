"""How a run leaves a pass, ends, is cancelled or starts afresh."""

from collections.abc import Sequence
from dataclasses import dataclass

from django.db import OperationalError
from django.db.models import Case, F, Q, TextField, Value, When
from django.db.models.functions import Cast, Coalesce

from django_durable import db, lifecycle
from django_durable.db import drivers, run_sql
from django_durable.definition.definitions import Definition
from django_durable.errors import RunNotFoundError, first_line
from django_durable.models import Approval, BufferedSignal, Checkpoint, Run, SignalWaiter, Webhook
from django_durable.models.fields import InstantField
from django_durable.models.run import ENDED, FORMAT
from django_durable.names import ENGINE_PREFIX, MAP_PREFIX, SUBSCRIBER_PREFIX
from django_durable.payloads import Encoded, dumps, stored
from django_durable.store import excuses, restarts, runs, set_aside, signals, streams, turns
from django_durable.store.claims import Claim, Lease
from django_durable.store.families import batches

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
    setbacks: int = 0
    failed_position: int | None = None
    suspended_after: int | None = None
    # The workflow and the input with which it starts afresh.
    restart: tuple[Definition, Encoded] | None = None

    def row(self, lease: Lease) -> run_sql.Row:
        return {
            **lease.fence(),
            "status": self.status,
            "result": self.result,
            "error": self.error,
            "wake_at": self.due_at,
            "due_in": self.due_in,
            "setbacks": self.setbacks,
            "failed_position": self.failed_position,
            "suspended_after": self.suspended_after,
        }


def is_one_row(claim: Claim, state: NextState, *, has_open: bool) -> bool:
    """Whether `finish` would write the run's row alone, so that the write can share another's commit."""
    return not (state.restart or (state.status in ENDED and (claim.run.parent_id or has_open)))


def finish(claim: Claim, state: NextState, *, has_open: bool = False) -> None:
    """Give up the lease. Unless `is_one_row`, the caller holds the run's row. `has_open`: it may have left a wait."""
    run = claim.run
    run_sql.finish([state.row(claim.lease)], aware=True)
    if state.restart:
        _restart(run.run_id, *state.restart)
        if run.streamed is not None:
            streams.end_history(run.run_id)
        if run.mended:
            set_aside.outgrow(run.run_id, run.mended)
    elif state.status in ENDED:
        if has_open:
            _close_open([run.run_id], db.now())
        if run.parent_id:
            tell_parent(run.run_id)
        elif state.status == "completed":
            restarts.note_completion(run.run_id)


def after_finish(claim: Claim, state: NextState) -> None:
    """Once the state is committed, tell whoever listens."""
    if state.status in ENDED or (state.status == "blocked" and not claim.run.was_blocked):
        _announce([claim.run.run_id], blocked=state.status == "blocked")
    elif state.status == "pending" and state.due_in is not None:
        db.notify()


def _close_open(run_ids: Sequence[str], now: int, *, undoing: bool = False) -> None:
    checkpoints = Checkpoint.objects.filter(run__in=run_ids).open()
    (checkpoints.exclude(kind="undo") if undoing else checkpoints).update(status="cancelled", ended_at=now)
    SignalWaiter.objects.filter(run__in=run_ids).delete()
    Approval.objects.filter(run__in=run_ids, status="open").update(status="closed")


def report_of(run_id: str, status: str, error: str) -> str:
    return dumps({"run_id": run_id, "status": status, "error": first_line(error)})


def tell_parent(run_id: str) -> None:
    text = Cast("result", TextField())
    ended = Run.objects.filter(pk=run_id, parent__isnull=False)
    for parent, token, status, error, result in ended.values_list("parent", "parent_token", "status", "error", text):
        report = report_of(run_id, status, error)
        if token.startswith(MAP_PREFIX):
            # One of many reports: the parent collects them, and none ends its wait.
            signals.buffer(token, report, owner=parent)
        elif (
            signals.send(token, stored.join([report, result or "null"]), owner=parent).delivered and status == "failed"
        ):
            excuses.pass_to_parent([run_id])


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
        cancel_families([run.pk], compensate=compensate)
        if run.parent_id and not compensate:
            tell_parent(run.pk)
    return True


def cancel_families(run_ids: Sequence[str], *, compensate: bool) -> None:
    """Cancel locked, unfinished runs and all their descendants."""
    parents, are_descendants = run_ids, False
    while parents:
        for batch in batches(run_ids):
            _cancel_batch(batch, compensate)
            if are_descendants and not compensate:
                # A parent that has failed can be retried, and would then wait for ever.
                for orphan in Run.objects.filter(pk__in=batch, parent__status="failed").values_list("pk", flat=True):
                    tell_parent(orphan)
        are_descendants = True
        children = [Run.objects.filter(parent__in=batch) for batch in batches(parents)]
        run_ids = [pk for each in children for pk in each.lock_unfinished()]
        # A child that has ended may have left children of its own running.
        parents = [pk for each in children for pk in each.values_list("pk", flat=True)]


def _cancel_batch(run_ids: Sequence[str], compensate: bool) -> None:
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
        turns.note_endings(run_ids, now)
        _announce(run_ids)
    _close_open(run_ids, now, undoing=compensate)


def _restart(run_id: str, workflow: Definition, input: Encoded) -> None:
    Run.objects.filter(pk=run_id).update(
        version=workflow.version,
        queue=Case(When(keeps_queue=True, then=F("queue")), default=Value(workflow.queue)),
        input=input,
        first_generation=Coalesce("first_generation", "generation"),
        generation=runs.new_generation(),
        patches=None,
        suspended_after=None,
        format=FORMAT,
    )
    Checkpoint.objects.filter(run=run_id).delete()
    SignalWaiter.objects.filter(run=run_id).delete()
    # Another branch's fan-out will release no more of its children.
    Run.objects.filter(parent=run_id, status="pending", due_at=None).update(due_at=db.now())
    Approval.objects.filter(run=run_id, status="open").update(status="withdrawn")
    Webhook.objects.filter(run=run_id, revoked_at=None).update(revoked_at=db.now())
    Run.objects.filter(parent=run_id).update(parent=None, parent_token=None)
    # Nothing can wait on the old generation's tokens again. Updates and broadcasts are for the run, and stay.
    lasting = Q(token__startswith=f"{ENGINE_PREFIX}update:") | Q(token__startswith=SUBSCRIBER_PREFIX)
    BufferedSignal.objects.filter(run=run_id).exclude(lasting).delete()


def _announce(run_ids: Sequence[str], *, blocked: bool = False) -> None:
    signal = lifecycle.run_blocked if blocked else lifecycle.run_ended

    def send() -> None:
        for run in Run.objects.filter(pk__in=run_ids):
            # A restart or a repair may have come first.
            if blocked or run.has_ended:
                signal.send_robust(Run, run=run)

    if signal.has_listeners(Run):
        db.connection().on_commit(send, robust=True)
