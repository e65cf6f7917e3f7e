"""What an operator does to all runs at once: count, check and prune them."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from django.db.models import Count, Exists, OuterRef, Q, QuerySet

from django_durable import db, instants
from django_durable.db import claim_sql
from django_durable.definition import registry
from django_durable.engine import execution
from django_durable.engine.claims import Claim
from django_durable.models import Approval, BufferedSignal, Run, SignalReceipt, SignalWaiter, Webhook

_BATCH = 200


def stats() -> dict[str, Any]:
    now = db.now()
    counts = dict(Run.objects.values_list("status").annotate(count=Count("*")))
    due = Run.objects.due(now)
    # A signal that no worker has routed is work that is due, although its run does not say so yet.
    oldest = [
        due.order_by("due_at").values_list("due_at", flat=True).first(),
        BufferedSignal.objects.filter(routed=False).values_list("sent_at", flat=True).first(),
    ]
    since = min((instants.from_datetime(moment) for moment in oldest if moment), default=None)
    return {
        "runs": {status: counts.get(status, 0) for status in Run.Status.values},
        "due": due.count(),
        "oldest_due_seconds": None if since is None else round((now - since) / instants.SECOND, 3),
        "waiters": SignalWaiter.objects.count(),
        "buffered_signals": BufferedSignal.objects.count(),
        "open_approvals": Approval.objects.open().count(),
    }


def check() -> Iterator[tuple[Claim, str | None]]:
    """Each unfinished run, with why the code in this process could not continue it, if it could not."""
    after = ""
    while batch := [Claim(*row) for row in claim_sql.unfinished(after=after, limit=_BATCH)]:
        after = batch[-1].run_id
        while batch:
            claim = batch.pop(0)
            yield claim, _problem(claim)


def _problem(claim: Claim) -> str | None:
    if (claim.workflow, claim.version) not in registry.workflows:
        return f"There is no code for version {claim.version} of this workflow. Keep it until its runs have ended."
    outcome = execution.replay(claim)
    if outcome.status == "pending" and not outcome.restart:
        return f"It could not be replayed: {outcome.note}"
    return outcome.error if outcome.status == "blocked" else None


def prune(older_than: timedelta, *, signals: bool, dry_run: bool) -> dict[str, int]:
    cutoff = db.now() - instants.span(older_than)
    # A fan-out reads its children's results when the last one ends.
    parent_at_work = Exists(Run.objects.filter(pk=OuterRef("parent")).unfinished())
    doomed: dict[str, QuerySet[Any]] = {
        "runs": Run.objects.ended_before(cutoff).filter(~parent_at_work),
        "webhooks": Webhook.objects.filter(Q(expires_at__lte=cutoff) | Q(revoked_at__lte=cutoff)),
    }
    if signals:
        doomed["signals"] = BufferedSignal.objects.unclaimed().filter(sent_at__lte=cutoff)
        doomed["idempotency_keys"] = SignalReceipt.objects.filter(created_at__lte=cutoff)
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
