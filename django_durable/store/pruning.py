"""Deleting what is no longer needed, in short transactions beside live workers."""

from datetime import timedelta
from typing import Any

from django.db.models import Exists, Min, OuterRef, Q, QuerySet

from django_durable import db, instants
from django_durable.models import (
    Broadcast,
    BufferedSignal,
    ChunkBatch,
    Delivery,
    Run,
    SetAside,
    SignalReceipt,
    Subscriber,
    Webhook,
)
from django_durable.store import approvals, waiters

_BATCH = 200


def prune(older_than: timedelta, *, signals: bool, dry_run: bool) -> dict[str, int]:
    cutoff = db.now() - instants.span(older_than)
    lapsed = _lapsed_by(cutoff)
    # A fan-out reads its children's results when the last one ends, which for a failed parent is after its retry.
    may_go_on = Q(ended_at=None) | Q(status__in=["failed", "cancelled"], ended_at__gt=cutoff)
    parent_at_work = Exists(Run.objects.filter(may_go_on, pk=OuterRef("parent")))
    doomed: dict[str, QuerySet[Any]] = {
        "runs": Run.objects.ended_before(cutoff).filter(~parent_at_work),
        "webhooks": Webhook.objects.filter(Q(expires_at__lte=cutoff) | Q(revoked_at__lte=cutoff)),
        "delivery_ids": Delivery.objects.filter(received_at__lte=cutoff),
        "broadcasts": Broadcast.objects.handed_out().filter(sent_at__lte=cutoff),
        "expired_signals": BufferedSignal.objects.unclaimed().filter(expires_at__lte=lapsed),
    }
    if not signals:
        # It is how anyone would learn of its signal.
        doomed["runs"] = doomed["runs"].filter(~Exists(BufferedSignal.objects.filter(restarts=OuterRef("pk"))))
    else:
        doomed["signals"] = (
            BufferedSignal.objects.unclaimed().filter(sent_at__lte=cutoff).exclude(expires_at__lte=lapsed)
        )
        doomed["idempotency_keys"] = SignalReceipt.objects.filter(created_at__lte=cutoff)
    if not dry_run:
        left: list[QuerySet[Any]] = [SetAside.objects.orphaned(), ChunkBatch.objects.orphaned(), *approvals.orphans()]
        for orphans in left:
            _delete(orphans)
        is_gone = ~Exists(Run.objects.filter(pk=OuterRef("run")))
        _delete(Subscriber.objects.filter(is_gone))
        # A sender locks no run, so its signal may be committed after that was deleted.
        _delete(BufferedSignal.objects.filter(is_gone, run__isnull=False))
    return {name: rows.count() if dry_run else _delete(rows) for name, rows in doomed.items()}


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


def discard_signals(signals: QuerySet[BufferedSignal]) -> None:
    """Delete those of them that no run is about to take."""
    with db.transaction():
        BufferedSignal.objects.discardable().filter(pk__in=signals.values("pk")).delete()
