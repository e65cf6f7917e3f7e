"""What an operator does to get a run going again."""

from django_durable import db
from django_durable.models import Approval, BufferedSignal, Checkpoint, Run
from django_durable.models.checkpoint import LOOP_TIMER
from django_durable.names import CHILD_PREFIX
from django_durable.store import endings

_NEVER = 2**62


def retry(run_id: str) -> bool:
    """Make the run pending, and reopen the checkpoint that stopped it. False if there is nothing to retry."""
    with db.transaction():
        run = Run.objects.locked().named(run_id)
        checkpoints = Checkpoint.objects.filter(run=run.pk)
        if run.status == "running" or (run.status == "failed" and checkpoints.filter(kind="undo").exists()):
            return False
        if not checkpoints.replaced().update(replaced_by="") and run.status not in ("failed", "blocked"):
            return False
        if run.failed_position is not None:
            _reopen_from(checkpoints.get(position=run.failed_position))
        if run.status == "failed":
            Approval.objects.filter(run=run.pk, status="closed").update(status="open")
            _report_cancelled_children(run)
        Run.objects.filter(pk=run.pk).update(
            status="pending",
            due_at=db.now(),
            ended_at=None,
            error="",
            failed_position=None,
            setbacks=0,
            crashes=0,
        )
        db.notify()
    return True


def _report_cancelled_children(run: Run) -> None:
    """Rows that a format 1 process cancelled along with an ancestor never told their own parent."""
    children = Run.objects.filter(parent=run.pk, status="cancelled", parent_token__startswith=CHILD_PREFIX)
    unheard = children.exclude(parent_token__in=BufferedSignal.objects.filter(run=run.pk).values("token")).exclude(
        parent_token__in=Checkpoint.objects.filter(run=run.pk, token__isnull=False).values("token")
    )
    for child_id in unheard.values_list("pk", flat=True):
        endings.tell_parent(child_id)


def _reopen_from(failure: Checkpoint) -> None:
    """In a branch, the failure also cancelled the calls of other branches, and steps in flight may have failed too."""
    later = Checkpoint.objects.filter(run=failure.run_id, seen__gt=failure.seen or _NEVER)
    cancelled = later.filter(status="cancelled")
    # Its children have been cancelled, and new ones would do again what they had done.
    if cancelled.filter(kind="map", detail__isnull=False).exists():
        return
    # A timer of asyncio's may be a timeout around the very call that is retried, so it starts again.
    sleeps = cancelled.filter(kind="sleep", wake_at__isnull=False).exclude(name=LOOP_TIMER)
    sleeps.update(status="sleeping", seen=0, ended_at=None)
    cancelled.delete()
    for each in (failure, *later.filter(kind="step", status="failed")):
        _reopen(each)


def _reopen(checkpoint: Checkpoint) -> None:
    """It keeps its position, so that no other step can be given its idempotency key."""
    row = Checkpoint.objects.filter(pk=checkpoint.pk)
    row.filter(seen__gt=0).update(seen=0)
    if checkpoint.kind == "sleep":
        row.delete()
    elif checkpoint.status == "failed":
        row.update(status="retrying", attempts=0, error=None, wake_at=db.now(), ended_at=None)
    else:
        detail = {**checkpoint.detail, "reopened": True}
        row.update(status="waiting", detail=detail, wake_at=None, replaced_by="", ended_at=None)


def wake_now(run_id: str, position: int) -> bool:
    """Cut short the sleep, or the step's backoff, at `position`. False if the run is no longer there."""
    with db.transaction():
        run = Run.objects.locked().named(run_id)
        timers = Checkpoint.objects.filter(run=run.pk, position=position, status__in=["sleeping", "retrying"])
        now = db.now()
        if run.status != "suspended" or not timers.update(wake_at=now):
            return False
        Run.objects.filter(pk=run.pk).update(due_at=now)
        db.notify()
    return True
