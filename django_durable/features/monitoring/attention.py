"""Which runs need an operator's attention."""

from django_durable import instants
from django_durable.features.webhooks.models import Webhook
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import OVERDUE, Run, RunQuerySet
from django_durable.signals.restarts import runs_with_unread_signals


def needing_attention(runs: RunQuerySet, now: int) -> RunQuerySet:
    """Return those of the runs that are blocked, failed, overdue, replaced, or in a wait that may never end."""
    stopped = Run.objects.troubled().values("pk")
    failed_by_child = Run.objects.troubled().filter(error__startswith="ChildError").values("pk")
    their_children = Run.objects.filter(parent__in=failed_by_child, acknowledged=Run.PASSED_ON, status="failed")
    others = [
        their_children.values("pk"),
        Run.objects.overdue(now).values("pk"),
        Checkpoint.objects.replaced().order_by().values("run"),
        runs_with_unread_signals().values("pk"),
        Checkpoint.objects.untaken(now - instants.span(OVERDUE)).order_by().values("run"),
        Webhook.objects.waiters_cut_off(now).values("run"),
    ]
    # In a union, each kind uses its own index.
    return runs.filter(pk__in=stopped.union(*others, all=True))
