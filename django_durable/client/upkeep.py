"""What an operator does to all runs at once: count and check them."""

from collections.abc import Iterator
from typing import Any

from django.db.models import Count

from django_durable import db, instants
from django_durable.calls.entry import call_workflow
from django_durable.definition import registry
from django_durable.models import Approval, BufferedSignal, Run, SignalWaiter
from django_durable.replay import execution
from django_durable.store import claims
from django_durable.store.claims import Snapshot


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


def check() -> Iterator[tuple[Snapshot, str | None]]:
    """Each unfinished run, with why the code in this process could not continue it, if it could not."""
    for run in claims.unfinished():
        if (run.workflow, run.version) not in registry.workflows:
            claims.finds_code_for([run.workflow])
        yield run, _problem(run)


def _problem(run: Snapshot) -> str | None:
    if (run.workflow, run.version) not in registry.workflows:
        return f"There is no code for version {run.version} of this workflow. Keep it until its runs have ended."
    outcome = execution.replay(run, call_workflow)
    if outcome.status == "pending" and not outcome.restart:
        return f"It could not be replayed: {outcome.note}"
    return outcome.error if outcome.status == "blocked" else None
