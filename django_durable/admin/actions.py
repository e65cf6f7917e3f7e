"""The actions that an operator can take on one run.

An entry in ACTIONS gets a button, a page, and the checks and logging of `presentation/admin/action_view.py`.
"""

from functools import partial
from typing import Any

from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_durable.features.repairs.admin import run_actions
from django_durable.features.retention import admin as retention_admin
from django_durable.features.updates import admin as update_admin
from django_durable.features.webhooks import admin as webhook_admin
from django_durable.presentation import waits
from django_durable.presentation.admin import forms, preconditions
from django_durable.presentation.admin.action_view import Action, ActionResult, waiter_on
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import Run
from django_durable.signals import api as signal_api


def _signal(request: HttpRequest, run: Run, token: str, payload: Any) -> ActionResult:
    """Send a signal, and log it on the run that receives it, which may not be the run whose page this is."""
    waiter = waiter_on(token)
    sent = signal_api.signal(token, payload)
    affected = Run(pk=sent.run_id) if sent.run_id else waiter
    if affected:
        return ActionResult(
            _("Sent a signal on “%(token)s” to run “%(run)s”.") % {"token": token, "run": affected}, affected
        )
    return ActionResult(_("Sent a signal on “%(token)s”. It is buffered until a run takes it.") % {"token": token})


def _answer(approved: bool, request: HttpRequest, run: Run, position: int, index: int) -> ActionResult:
    """Approve or reject: send `{"approved": ...}` to the wait at `position`, if that wait is still open.

    `index` selects one of the wait's `approve_tokens`.
    """
    wait = Checkpoint.objects.filter(run=run.pk, position=position).first()
    tokens = approve_tokens(wait) if wait else []
    token = tokens[index] if 0 <= index < len(tokens) else None
    if token is not None:
        forms.check_fit(token, {"approved": approved})
    if token is None or not signal_api.answer(run.pk, position, token, {"approved": approved}):
        raise ValidationError(_("The run is no longer waiting for that answer."))
    return ActionResult((_("Approved “%(token)s”.") if approved else _("Rejected “%(token)s”.")) % {"token": token})


def approve_tokens(wait: Checkpoint) -> list[str]:
    """Return the wait's tokens that get Approve and Reject buttons."""
    return [token for token in waits.ordinary_tokens(wait) if token.startswith("approve")]


def _answer_action(label: Any, approved: bool) -> Action:
    perform = partial(_answer, approved)
    return Action(label, "send_signal", perform, forms.AnswerForm, asks=False, precondition=preconditions.not_listening)


# In the order of their buttons.
ACTIONS = {
    "approve": _answer_action(gettext_lazy("Approve"), True),
    "reject": _answer_action(gettext_lazy("Reject"), False),
    "wake": run_actions.WAKE,
    "retry": run_actions.RETRY,
    "rewind": run_actions.REWIND,
    "dismiss": run_actions.DISMISS,
    "signal": Action(
        gettext_lazy("Send signal"),
        "send_signal",
        _signal,
        forms.SignalForm,
        precondition=preconditions.not_listening,
    ),
    "update": update_admin.UPDATE,
    "mint": webhook_admin.MINT,
    "cancel": run_actions.CANCEL,
    "forget": retention_admin.FORGET,
}
# These actions apply to one checkpoint, so `buttons.py` builds their buttons for it. The others apply to the run.
ON_CHECKPOINTS = ("approve", "reject", "wake")
