"""Why an action cannot apply to a run, and what must be confirmed before one does. Each gives "" if nothing."""

from typing import Any

from django.utils.translation import gettext as _

from django_durable import instants
from django_durable.definition import registry
from django_durable.models import Checkpoint, Run


def ended(run: Run) -> str:
    return _("The run has ended (%(status)s).") % {"status": run.status} if run.has_ended else ""


def not_listening(run: Run) -> str:
    return ended(run) or (_("The run is being cancelled.") if run.cancelling else "")


def to_dismiss(run: Run) -> str:
    if run.status != "failed":
        return ended(run) or _("The run has not failed.")
    return _("Its failure has been dismissed.") if run.excused == Run.DISMISSED else ""


def to_wake(run: Run, timer: Checkpoint, now: int) -> str:
    if timer.wake_at and instants.from_datetime(timer.wake_at) <= now:
        return _("It is already due, and waits for a worker.")
    if run.status != "suspended":
        return _("Only a suspended run can be woken, and this one is %(status)s.") % {"status": run.status}
    return ""


def unknown_update(run: Run, name: str, **given: Any) -> str:
    workflow = registry.workflows.get((run.workflow, run.version))
    if (workflow and name in workflow.validators) or run.checkpoints.filter(kind="update", name=name).exists():
        return ""
    text = _(
        "Nothing in this run waits for an update named “%(name)s”, or ever has. Check the name. "
        "If you send it, it stays among the buffered signals until the run asks for it."
    )
    return text % {"name": name}
