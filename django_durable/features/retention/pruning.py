"""Deleting what is no longer needed, in short transactions beside live workers."""

from datetime import timedelta
from typing import Any

from django.db.models import Exists, Min, OuterRef, Q, QuerySet

from django_durable import db, hooks, instants
from django_durable.runs.hooks import RunHooks
from django_durable.runs.run_model import Run
from django_durable.signals import waiters
from django_durable.signals.models import BufferedSignal, SignalReceipt

_BATCH = 200


def prune(older_than: timedelta, *, signals: bool, dry_run: bool) -> dict[str, int]:
    cutoff = db.now() - instants.span(older_than)
    lapsed = _lapsed_by(cutoff)
    # A fan-out reads its children's results when the last one ends, which for a failed parent is after its retry.
    may_go_on = Q(ended_at=None) | Q(status__in=["failed", "cancelled"], ended_at__gt=cutoff)
    parent_at_work = Exists(Run.objects.filter(may_go_on, pk=OuterRef("parent")))
    removed: dict[str, QuerySet[Any]] = {"runs": Run.objects.ended_before(cutoff).filter(~parent_at_work)}
    for each in hooks.of(RunHooks):
        removed.update(each.prunable(cutoff))
    removed["expired_signals"] = BufferedSignal.objects.unclaimed().filter(expires_at__lte=lapsed)
    if not signals:
        # It is how anyone would learn of its signal.
        removed["runs"] = removed["runs"].filter(~Exists(BufferedSignal.objects.filter(restarts=OuterRef("pk"))))
    else:
        removed["signals"] = (
            BufferedSignal.objects.unclaimed().filter(sent_at__lte=cutoff).exclude(expires_at__lte=lapsed)
        )
        removed["idempotency_keys"] = SignalReceipt.objects.filter(created_at__lte=cutoff)
    if not dry_run:
        is_gone = ~Exists(Run.objects.filter(pk=OuterRef("run")))
        # A sender locks no run, so its signal may be committed after that was deleted.
        _delete(BufferedSignal.objects.filter(is_gone, run__isnull=False))
    return {name: rows.count() if dry_run else _delete(rows) for name, rows in removed.items()}


def _lapsed_by(cutoff: int) -> int:
    """A run that is waiting for a worker may yet take a signal that has expired since it became due."""
    due = Run.objects.filter(due_at__isnull=False).order_by("due_at").values_list("due_at", flat=True).first()
    at_work = Run.objects.filter(status="running").aggregate(since=Min("was_due_at"))["since"]
    return max(cutoff, min([db.now(), *(instants.from_datetime(each) for each in (due, at_work) if each)]))


def _delete(rows: QuerySet[Any]) -> int:
    deleted = 0
    while True:
        with db.transaction():
            # Locked, so that a run which is being retried is not deleted from under it.
            batch = list(rows.order_by().select_for_update(skip_locked=True).values_list("pk", flat=True)[:_BATCH])
            if rows.model is BufferedSignal:
                waiters.keep_keys(BufferedSignal.objects.filter(pk__in=batch, expires_at__isnull=False))
            rows.model.objects.filter(pk__in=batch).only("pk").delete()
        if not batch:
            return deleted
        deleted += len(batch)
