"""What happens around a run when it ends, is cancelled or starts afresh. The caller holds the run's row."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.db.models import Case, F, TextField, Value, When
from django.db.models.functions import Cast

from django_durable import db, lifecycle
from django_durable.definition.workflows import Workflow
from django_durable.engine import runs, signals
from django_durable.errors import first_line
from django_durable.models import Approval, BufferedSignal, Checkpoint, Run, SignalWaiter, Webhook
from django_durable.models.fields import InstantField
from django_durable.names import ENGINE_PREFIX
from django_durable.payloads import Encoded, dumps

CHILD_PREFIX = f"{ENGINE_PREFIX}child:"
MAP_PREFIX = f"{ENGINE_PREFIX}map:"

_BATCH = 500


def close_open(run_ids: Sequence[str], now: int, *, undoing: bool = False) -> None:
    checkpoints = Checkpoint.objects.filter(run__in=run_ids).open()
    (checkpoints.exclude(kind="undo") if undoing else checkpoints).update(status="cancelled", ended_at=now)
    SignalWaiter.objects.filter(run__in=run_ids).delete()
    Approval.objects.filter(run__in=run_ids, status="open").update(status="closed")


def tell_parent(run_id: str) -> None:
    text = Cast("result", TextField())
    ended = Run.objects.filter(pk=run_id, parent__isnull=False)
    for parent, token, status, error, result in ended.values_list("parent", "parent_token", "status", "error", text):
        report = dumps({"run_id": run_id, "status": status, "error": first_line(error)})
        if token.startswith(MAP_PREFIX):
            # One of many reports: the parent collects them, and none ends its wait.
            signals.buffer(token, report, owner=parent)
        else:
            signals.send(token, f"[{report},{result or 'null'}]", owner=parent)


def cancel(run_ids: Sequence[str], *, compensate: bool) -> None:
    """Cancel locked, unfinished runs and all their descendants."""
    parents = run_ids
    while parents:
        for batch in batches(run_ids):
            _cancel_batch(batch, compensate)
        children = [Run.objects.filter(parent__in=batch) for batch in batches(parents)]
        run_ids = [pk for each in children for pk in each.lock_unfinished()]
        # A child that has ended may have left children of its own running.
        parents = [pk for each in children for pk in each.values_list("pk", flat=True)]


def batches(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (ids[start : start + _BATCH] for start in range(0, len(ids), _BATCH))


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
        announce(run_ids)
    close_open(run_ids, now, undoing=compensate)


def restart(run_id: str, workflow: Workflow[Any], input: Encoded) -> None:
    Run.objects.filter(pk=run_id).update(
        version=workflow.version,
        queue=workflow.queue,
        input=input,
        generation=runs.new_generation(),
        patches=None,
    )
    Checkpoint.objects.filter(run=run_id).delete()
    Approval.objects.filter(run=run_id, status="open").update(status="withdrawn")
    Webhook.objects.filter(run=run_id, revoked_at=None).update(revoked_at=db.now())
    Run.objects.filter(parent=run_id).update(parent=None, parent_token=None)
    # Nothing can wait on the old generation's tokens again. Updates are addressed to the run, and stay.
    BufferedSignal.objects.filter(run=run_id).exclude(token__startswith=f"{ENGINE_PREFIX}update:").delete()


def announce(run_ids: Sequence[str], *, blocked: bool = False) -> None:
    signal = lifecycle.run_blocked if blocked else lifecycle.run_ended

    def send() -> None:
        for run in Run.objects.filter(pk__in=run_ids):
            signal.send_robust(Run, run=run)

    if signal.has_listeners(Run):
        db.connection().on_commit(send, robust=True)
