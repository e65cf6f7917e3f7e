"""Creating child runs, telling a parent that its child has ended, and cancelling descendants."""

from collections.abc import Sequence

from django.db.models import TextField
from django.db.models.functions import Cast

from django_durable import db
from django_durable.definition.definitions import Definition
from django_durable.errors import first_line
from django_durable.features.children.tokens import MAP_PREFIX
from django_durable.payloads import dumps, stored
from django_durable.runs import endings
from django_durable.runs.batches import batches
from django_durable.runs.leases import Snapshot
from django_durable.runs.run_model import Run, RunQuerySet
from django_durable.runs.store import NewRun, create
from django_durable.signals import sending


def create_children(parent: Snapshot, token: str, workflow: Definition, runs: Sequence[NewRun]) -> None:
    """The parent hears of their ends on `token`. They have its priority, if it has one, and its rules."""
    inherited = {"priority": parent.priority or None, "captured": parent.captured, "format": max(parent.format, 2)}
    create(workflow, runs, parent=(parent.run_id, token), **inherited)


def release(run_ids: Sequence[str], now: int) -> None:
    """Make held runs due."""
    Run.objects.filter(pk__in=run_ids, due_at=None, ended_at=None, lease=None, cancelling=False).update(due_at=now)
    db.notify()


def report_of(run_id: str, status: str, error: str) -> str:
    return dumps({"run_id": run_id, "status": status, "error": first_line(error)})


def tell_parent(run_id: str) -> None:
    text = Cast("result", TextField())
    ended = Run.objects.filter(pk=run_id, parent__isnull=False)
    for parent, token, status, error, result in ended.values_list("parent", "parent_token", "status", "error", text):
        report = report_of(run_id, status, error)
        if token.startswith(MAP_PREFIX):
            # One of many reports: the parent collects them, and none ends its wait.
            sending.buffer(token, report, owner=parent)
        elif (
            sending.send(token, stored.join([report, result or "null"]), owner=parent).delivered and status == "failed"
        ):
            mark_passed_on([run_id])


def cancel_families(run_ids: Sequence[str], *, compensate: bool) -> None:
    """Cancel locked, unfinished runs and all their descendants."""
    for batch in batches(run_ids):
        endings.cancel_locked(batch, compensate=compensate)
    cancel_descendants(run_ids, compensate=compensate)


def cancel_descendants(parents: Sequence[str], *, compensate: bool) -> None:
    """Cancel the unfinished descendants of locked runs, one generation at a time."""
    while parents:
        children = [Run.objects.filter(parent__in=batch) for batch in batches(parents)]
        unfinished = [pk for each in children for pk in each.lock_unfinished()]
        # A child that has ended may have left children of its own running.
        parents = [pk for each in children for pk in each.values_list("pk", flat=True)]
        for batch in batches(unfinished):
            endings.cancel_locked(batch, compensate=compensate)
            if not compensate:
                # A parent that has failed can be retried, and would then wait for ever.
                for orphan in Run.objects.filter(pk__in=batch, parent__status="failed").values_list("pk", flat=True):
                    tell_parent(orphan)


def lock_with_descendants(runs: RunQuerySet) -> dict[str, bool]:
    """For each, whether it is unfinished. One that has ended may have left children running."""
    found: dict[str, bool] = {}
    level = [runs]
    while rows := [row for each in level for row in each.locked().values_list("pk", "ended_at")]:
        found.update((pk, ended_at is None) for pk, ended_at in rows)
        level = [Run.objects.filter(parent__in=batch) for batch in batches([pk for pk, _ in rows])]
    return found


def mark_passed_on(run_ids: Sequence[str]) -> None:
    """Their parent has been told. It either handles their failure, or fails and needs attention itself."""
    if run_ids:
        # A child that someone has locked is being retried or deleted, and its parent's pass must not wait for that.
        free = Run.objects.filter(pk__in=run_ids).locked(skip=True).values_list("pk", "status", "acknowledged")
        failed = [pk for pk, status, acknowledged in free if status == "failed" and not acknowledged]
        Run.objects.filter(pk__in=failed).update(acknowledged=Run.PASSED_ON)
