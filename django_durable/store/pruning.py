"""Deleting what is no longer needed, in short transactions beside live workers."""

from datetime import timedelta
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet

from django_durable import db, instants
from django_durable.models import BufferedSignal, ChunkBatch, Delivery, Run, SetAside, SignalReceipt, Webhook
from django_durable.store import approvals

_BATCH = 200


def prune(older_than: timedelta, *, signals: bool, dry_run: bool) -> dict[str, int]:
    cutoff = db.now() - instants.span(older_than)
    # A fan-out reads its children's results when the last one ends, which for a failed parent is after its retry.
    may_go_on = Q(ended_at=None) | Q(status__in=["failed", "cancelled"], ended_at__gt=cutoff)
    parent_at_work = Exists(Run.objects.filter(may_go_on, pk=OuterRef("parent")))
    doomed: dict[str, QuerySet[Any]] = {
        "runs": Run.objects.ended_before(cutoff).filter(~parent_at_work),
        "webhooks": Webhook.objects.filter(Q(expires_at__lte=cutoff) | Q(revoked_at__lte=cutoff)),
        "delivery_ids": Delivery.objects.filter(received_at__lte=cutoff),
    }
    if signals:
        doomed["signals"] = BufferedSignal.objects.unclaimed().filter(sent_at__lte=cutoff)
        doomed["idempotency_keys"] = SignalReceipt.objects.filter(created_at__lte=cutoff)
    if not dry_run:
        for orphans in (SetAside.objects.orphaned(), ChunkBatch.objects.orphaned(), *approvals.orphans()):
            _delete(orphans)
    return {name: rows.count() if dry_run else _delete(rows) for name, rows in doomed.items()}


def _delete(rows: QuerySet[Any]) -> int:
    deleted = 0
    while True:
        with db.transaction():
            # Locked, so that a run which is being retried is not deleted from under it.
            batch = list(rows.order_by().select_for_update(skip_locked=True).values_list("pk", flat=True)[:_BATCH])
            rows.model.objects.filter(pk__in=batch).only("pk").delete()
        if not batch:
            return deleted
        deleted += len(batch)


def discard_signals(signals: QuerySet[BufferedSignal]) -> None:
    """Delete those of them that no run is about to take."""
    with db.transaction():
        BufferedSignal.objects.discardable().filter(pk__in=signals.values("pk")).delete()
