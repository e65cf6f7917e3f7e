"""Deletes old runs and related rows, in short transactions that do not hold up live workers."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.db.models import Case, Exists, Min, OuterRef, Q, QuerySet, Subquery, When
from django.db.models.lookups import IsNull

from django_durable import db, hooks, instants
from django_durable.db.connections import in_turns
from django_durable.features.retention import messages
from django_durable.runs import orphans
from django_durable.runs.batches import batches
from django_durable.runs.hooks import RunHooks
from django_durable.runs.run_model import Run
from django_durable.signals import waiters
from django_durable.signals.models import BufferedSignal, SignalReceipt

_BATCH_SIZE = 200
_SEARCH_SIZE = 100_000
HAS_UNREAD_SIGNAL = Exists(BufferedSignal.unscoped.filter(addressee=OuterRef("pk")))


def prune(older_than: timedelta, *, signals: bool, dry_run: bool) -> dict[str, int]:
    """Delete what is older than `older_than`, and return the number of rows of each kind.

    With `signals`, also delete old unclaimed signals that have not expired, and idempotency keys. With `dry_run`, only
    count.
    """
    cutoff = db.now() - instants.span(older_than)
    expiry_cutoff = _expiry_cutoff(cutoff)
    # Keep the children of a parent that may still continue. A fan-out reads its children's results when the last one
    # ends, which for a failed parent is after its retry.
    may_continue = Q(ended_at=None) | Q(status__in=["failed", "cancelled"], ended_at__gt=cutoff)
    prunable: dict[str, QuerySet[Any]] = {"runs": Run.objects.ended_before(cutoff).filter(has_no_parent(may_continue))}
    for each in hooks.of(RunHooks):
        prunable.update(each.prunable(cutoff))
    prunable["expired_signals"] = BufferedSignal.objects.unclaimed().filter(expires_at__lte=expiry_cutoff)
    if not signals:
        # Keep a run that has left a signal unread. The run is how an operator learns of that signal.
        prunable["runs"] = prunable["runs"].filter(~HAS_UNREAD_SIGNAL)
    else:
        prunable["signals"] = (
            BufferedSignal.objects.unclaimed().filter(sent_at__lte=cutoff).exclude(expires_at__lte=expiry_cutoff)
        )
        prunable["idempotency_keys"] = SignalReceipt.objects.filter(created_at__lte=cutoff)
    if not dry_run:
        is_gone = ~Exists(Run.unscoped.filter(pk=OuterRef("run")))
        # Delete orphaned signals. A sender locks no run, so a signal may be committed after its run was deleted.
        _delete(BufferedSignal.unscoped.filter(is_gone, run__isnull=False))
    counts = {name: rows.count() if dry_run else _delete(rows) for name, rows in prunable.items()}
    if not dry_run:
        _delete(messages.stale_links())
    if signals and not dry_run:
        _delete(messages.idle_past_tokens(cutoff))
    for each in () if dry_run else hooks.of(RunHooks):
        each.after_deleting()
    return counts


def has_no_parent(condition: Q) -> Q:
    """Return the condition that a run has no parent which matches `condition`."""
    # A scalar subquery looks up each parent by its key. Given EXISTS, a planner may search all runs for each child.
    parent = Run.unscoped.filter(pk=OuterRef("parent")).values(found=Case(When(condition, then=1)))
    return Q(IsNull(Subquery(parent), True))


def _expiry_cutoff(cutoff: int) -> int:
    """Return the time by which a signal must have expired to be deleted. It is never before `cutoff`.

    A run that is waiting for a worker may still take a signal that has expired since the run became due.
    """
    oldest_due = Run.unscoped.filter(due_at__isnull=False).order_by("due_at").values_list("due_at", flat=True).first()
    oldest_running = Run.unscoped.filter(status="running").aggregate(since=Min("was_due_at"))["since"]
    return max(
        cutoff, min([db.now(), *(instants.from_datetime(each) for each in (oldest_due, oldest_running) if each)])
    )


def _delete(rows: QuerySet[Any]) -> int:
    """Delete the rows in batches, each in its own transaction, and return how many. Locked rows are skipped."""
    deleted = 0
    while True:
        # Search once for many batches, and outside a transaction. Each search passes over all the rows that are kept.
        candidates = list(rows.order_by().values_list("pk", flat=True)[:_SEARCH_SIZE])
        count = _delete_candidates(rows, candidates) if candidates else 0
        deleted += count
        if not count:
            return deleted


def _delete_candidates(rows: QuerySet[Any], candidates: Sequence[Any]) -> int:
    """Delete those of the candidates that are still among the rows, and return how many."""
    left = list(batches(candidates, _BATCH_SIZE))
    counts = []

    def delete_batch() -> bool:
        counts.append(delete_unlocked(rows, left.pop()))
        return bool(left)

    in_turns(delete_batch)
    return sum(counts)


def delete_unlocked(rows: QuerySet[Any], candidates: Sequence[Any]) -> int:
    """Delete the candidates that are among the rows and are not locked, in the caller's transaction. Count them."""
    # Lock the rows, so that a run is not deleted in the middle of its retry.
    locked = rows.filter(pk__in=candidates).order_by().select_for_update(skip_locked=True, of=["self"])
    batch = list(locked.values_list("pk", flat=True))
    if rows.model is BufferedSignal:
        waiters.store_receipts(BufferedSignal.unscoped.filter(pk__in=batch, expires_at__isnull=False))
    if rows.model is Run:
        orphans.pass_on_subjects(batch)
    rows.model._base_manager.filter(pk__in=batch).only("pk").delete()
    return len(batch)
