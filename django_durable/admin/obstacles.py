"""Why an action cannot apply to a run, and what must be confirmed before one does. Each gives "" if nothing."""

from typing import Any

from django.utils.translation import gettext as _

from django_durable import instants
from django_durable.definition import registry
from django_durable.models import BufferedSignal, Checkpoint, Run
from django_durable.names import CHILD_PREFIX


def ended(run: Run) -> str:
    return _("The run has ended (%(status)s).") % {"status": run.status} if run.has_ended else ""


def not_listening(run: Run) -> str:
    return ended(run) or (_("The run is being cancelled.") if run.cancelling else "")


def to_retry(run: Run) -> str:
    if run.status in ("completed", "cancelled"):
        return ended(run)
    if run.status == "failed" and run.checkpoints.filter(kind="undo").exists():
        return _("Its undo steps have run, so it would go on from work that has been undone.")
    if run.status in ("failed", "blocked") or (run.status != "running" and run.checkpoints.replaced().exists()):
        return ""
    return _("The run has not failed, and is not blocked.")


def to_dismiss(run: Run) -> str:
    if run.status != "failed":
        return to_retry(run) or _("The run has not failed.")
    return _("Its failure has been dismissed.") if run.excused == Run.DISMISSED else ""


def to_wake(run: Run, timer: Checkpoint, now: int) -> str:
    if timer.wake_at and instants.from_datetime(timer.wake_at) <= now:
        return _("It is already due, and waits for a worker.")
    if run.status != "suspended":
        return _("Only a suspended run can be woken, and this one is %(status)s.") % {"status": run.status}
    return ""


def parent_has_heard(run: Run, **given: Any) -> str:
    """A parent hears of a child's end once, so it never learns how a retry went."""
    parent = Run.objects.filter(pk=run.parent_id).without_values().first() if run.status == "failed" else None
    if parent is None:
        return ""
    token, words = run.parent_token or "", {"parent": parent.pk}
    if undone := list(parent.checkpoints.filter(kind="undo").values_list("name", flat=True)[:5]):
        text = _(
            "Its parent, “%(parent)s”, has already acted on this failure with undo steps: %(steps)s. "
            "A retry does this run's work all the same, and the parent will not hear of it."
        )
        return text % {**words, "steps": ", ".join(undone)}
    if token.startswith(CHILD_PREFIX) and BufferedSignal.objects.filter(token=token).exists():
        text = _("Its parent, “%(parent)s”, has been sent this failure, and will see that and not the retry's outcome.")
        return "" if parent.status in ("completed", "cancelled") else text % words
    text = _(
        "Its parent, “%(parent)s”, has already acted on this failure. "
        "A retry does this run's work all the same, and the parent will not hear of it."
    )
    return text % words


def unknown_update(run: Run, name: str, **given: Any) -> str:
    workflow = registry.workflows.get((run.workflow, run.version))
    if (workflow and name in workflow.validators) or run.checkpoints.filter(kind="update", name=name).exists():
        return ""
    text = _(
        "Nothing in this run waits for an update named “%(name)s”, or ever has. Check the name. "
        "If you send it, it stays among the buffered signals until the run asks for it."
    )
    return text % {"name": name}
