"""Sending an update from the admin."""

from typing import Any

from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_durable.definition import registry
from django_durable.features.updates import api
from django_durable.features.updates.forms import UpdateForm
from django_durable.presentation.admin import preconditions
from django_durable.presentation.admin.action_view import Action, ActionResult
from django_durable.runs.run_model import Run


def unknown_update(run: Run, name: str, **given: Any) -> str:
    """Return a warning if the run has neither a validator nor a wait for an update of this name, or else ""."""
    workflow = registry.workflows.get((run.workflow, run.version))
    has_validator = workflow and name in workflow.validators
    if has_validator or run.checkpoints.filter(kind="update", name=name).exists():
        return ""
    text = _(
        "Nothing in this run waits for an update named “%(name)s”, or ever has. Check the name. "
        "If you send it, it stays among the buffered signals until the run asks for it."
    )
    return text % {"name": name}


def _update(request: HttpRequest, run: Run, name: str, payload: Any) -> ActionResult:
    result = api.update(run.pk, name, payload)
    if not result.accepted:
        raise ValidationError(_("The update was rejected: %(reason)s") % {"reason": result.reason})
    return ActionResult(_("Sent update “%(name)s”.") % {"name": name})


UPDATE = Action(
    gettext_lazy("Send update"),
    "send_signal",
    _update,
    UpdateForm,
    precondition=preconditions.not_listening,
    warns=unknown_update,
)
