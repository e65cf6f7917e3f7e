"""Why an action cannot apply to a run, and what must be confirmed before one does. Each gives "" if nothing."""

from django.utils.translation import gettext as _

from django_durable.runs.run_model import Run


def ended(run: Run) -> str:
    return _("The run has ended (%(status)s).") % {"status": run.status} if run.has_ended else ""


def not_listening(run: Run) -> str:
    return ended(run) or (_("The run is being cancelled.") if run.cancelling else "")
