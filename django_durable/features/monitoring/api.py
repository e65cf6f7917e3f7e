"""What an operator does to all runs at once: count and check them."""

from typing import Any

from django.db.models import QuerySet

from django_durable import db, instants
from django_durable.definition import registry
from django_durable.features.approvals.models import Approval
from django_durable.features.monitoring import counting, failure_groups
from django_durable.features.monitoring import stats as monitoring_stats
from django_durable.features.webhooks.models import Webhook
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import OVERDUE, Run
from django_durable.signals.models import BufferedSignal, SignalWaiter
from django_durable.signals.restarts import runs_with_unread_signals
from django_durable.worker.models import Worker


@db.needs_tables
def stats(*, exact: bool = False) -> dict[str, Any]:
    """The Overview's facts, as JSON. "approximate" names those that are not exact; `exact` reads all that it takes."""
    now = db.now()
    counts = {name: counting.count(rows, along, exact=exact) for name, (rows, along) in _counted(now).items()}
    counts["open_failures"] = failure_groups.count(exact=exact)
    workers = list(Worker.objects.live(now))
    lanes = monitoring_stats.due_lanes(now, counts["due"])
    known = {each.queue for each in registry.workflows.values()}
    groups = failure_groups.groups(exact=exact)
    busy, saw_all_limits = monitoring_stats.busy_limits(exact=exact)
    lists = {
        "queues": monitoring_stats.queues(lanes, workers, known, counts["due"].number, now),
        "unserved": monitoring_stats.unserved(lanes, workers, now),
        "limits": busy,
        "endings": monitoring_stats.endings(now, exact=exact),
        "failures": [monitoring_stats.failure_group(each, now) for each in groups],
    }
    # A signal that no worker has routed is work that is due, although its run does not say so yet.
    unrouted = BufferedSignal.objects.filter(routed=False).values_list("sent_at", flat=True)[:1]
    moments = [*(each.head for each in lanes), *unrouted]
    return {
        "runs": {status: counts[f"runs.{status}"].number for status in Run.Status.values},
        **{name: each.number for name, each in counts.items() if "." not in name},
        "oldest_due_seconds": max((monitoring_stats.seconds_since(each, now) for each in moments), default=None),
        "stranded_waits": _stranded(now),
        "workers": [monitoring_stats.worker(each, now) for each in workers],
        **lists,
        "approximate": [
            *(name for name, each in counts.items() if not each.exact),
            *(name for name, rows in lists.items() if not all(each["exact"] for each in rows)),
            *([] if saw_all_limits else ["limits.keys"]),
        ],
    }


def _stranded(now: int) -> int:
    untaken = Checkpoint.objects.untaken(now - instants.span(OVERDUE))
    return untaken.count() + Webhook.objects.waiters_cut_off(now).count()


def _counted(now: int) -> dict[str, tuple[QuerySet[Any], str]]:
    return {
        **{f"runs.{status}": (Run.objects.filter(status=status), "created_at") for status in Run.Status.values},
        "due": (Run.objects.due(now), "due_at"),
        "waiters": (SignalWaiter.objects.all(), "pk"),
        "left_signals_unread": (runs_with_unread_signals(), "pk"),
        "replaced_waits": (Checkpoint.objects.replaced(), "run_id"),
        "buffered_signals": (BufferedSignal.objects.all(), "pk"),
        "open_approvals": (Approval.objects.open(), "created_at"),
    }
