"""Preconditions of actions on a run. Each returns why the action cannot apply, or "" if it can."""

from django.utils.translation import gettext as _

from django_durable.runs.run_model import Run


def ended(run: Run) -> str:
    """Return a reason if the run has ended."""
    return _("The run has ended (%(status)s).") % {"status": run.status} if run.has_ended else ""


def not_listening(run: Run) -> str:
    """Return a reason if the run can take no more signals, because it has ended or is being cancelled."""
    return ended(run) or (_("The run is being cancelled.") if run.cancelling else "")
