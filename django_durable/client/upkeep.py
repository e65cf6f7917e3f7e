"""What an operator does to all runs at once: count and check them."""

from collections.abc import Iterator
from typing import Any

from django.db.models import QuerySet

from django_durable import db, instants
from django_durable.calls.entry import call_workflow
from django_durable.client import census, failures
from django_durable.db import counting
from django_durable.definition import registry
from django_durable.definition.definitions import Definition
from django_durable.definition.parameters import Arguments
from django_durable.models import Approval, BufferedSignal, Checkpoint, Run, SignalWaiter, Webhook
from django_durable.models.run import OVERDUE
from django_durable.models.worker import Worker
from django_durable.replay import execution
from django_durable.replay.passes import Pass
from django_durable.store import claims
from django_durable.store.claims import Snapshot


@db.needs_tables
def stats(*, exact: bool = False) -> dict[str, Any]:
    """The Overview's facts, as JSON. "approximate" names those that are not exact; `exact` reads all that it takes."""
    now = db.now()
    counts = {name: counting.count(rows, along, exact=exact) for name, (rows, along) in _counted(now).items()}
    counts["open_failures"] = failures.count(exact=exact)
    workers = list(Worker.objects.live(now))
    lanes = census.due_lanes(now, counts["due"])
    known = {each.queue for each in registry.workflows.values()}
    groups = failures.groups(exact=exact)
    busy, saw_all_limits = census.busy_limits(exact=exact)
    lists = {
        "queues": census.queues(lanes, workers, known, counts["due"].number, now),
        "unserved": census.unserved(lanes, workers, now),
        "limits": busy,
        "endings": census.endings(now, exact=exact),
        "failures": [census.failure_group(each, now) for each in groups],
    }
    # A signal that no worker has routed is work that is due, although its run does not say so yet.
    unrouted = BufferedSignal.objects.filter(routed=False).values_list("sent_at", flat=True)[:1]
    moments = [*(each.head for each in lanes), *unrouted]
    return {
        "runs": {status: counts[f"runs.{status}"].number for status in Run.Status.values},
        **{name: each.number for name, each in counts.items() if "." not in name},
        "oldest_due_seconds": max((census.seconds_since(each, now) for each in moments), default=None),
        "stranded_waits": _stranded(now),
        "workers": [census.worker(each, now) for each in workers],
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
        "left_signals_unread": (Run.objects.with_unread_signals(), "pk"),
        "replaced_waits": (Checkpoint.objects.replaced(), "run_id"),
        "buffered_signals": (BufferedSignal.objects.all(), "pk"),
        "open_approvals": (Approval.objects.open(), "created_at"),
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
    broken_rules: list[str] = []

    def front(current: Pass, workflow: Definition, arguments: Arguments) -> Any:
        current.broken_rules = broken_rules
        return call_workflow(current, workflow, arguments)

    outcome = execution.replay(run, front)
    if outcome.status == "pending" and not outcome.restart:
        return f"It could not be replayed: {outcome.note}"
    if outcome.status == "blocked":
        return outcome.error
    if broken_rules:
        return f"It goes on under the rules that it began with, but a new run would be blocked: {broken_rules[0]}"
    return None
