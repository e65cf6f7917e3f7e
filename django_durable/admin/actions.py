"""What an operator can do to one run. Each action returns what to write to the admin's log, or raises."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.forms import Form
from django.http import HttpRequest
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_durable.admin import forms
from django_durable.client import runs, signals, updates, webhooks
from django_durable.describe import wording
from django_durable.models import Checkpoint, Run, Webhook
from django_durable.store import repairs


class Action(NamedTuple):
    label: Any
    permission: str
    form: type[Form]
    perform: Callable[..., str]
    # Whether it has a page of its own, or is only a button.
    asks: bool = True


def _cancel(request: HttpRequest, run: Run, compensate: bool) -> str:
    if not runs.cancel(run.pk, compensate=compensate):
        raise ValidationError(_("The run had already ended."))
    return _("Cancelled, after its undo steps.") if compensate else _("Cancelled.")


def _retry(request: HttpRequest, run: Run) -> str:
    if not runs.retry(run.pk):
        raise ValidationError(_("There is nothing to retry."))
    return _("Retried.")


def _wake(request: HttpRequest, run: Run, position: int) -> str:
    if not repairs.wake_now(run.pk, position):
        raise ValidationError(_("The run is no longer asleep there."))
    return _("Woken.")


def _signal(request: HttpRequest, run: Run, token: str, payload: Any, key: Any) -> str:
    sent = signals.signal(token, payload, idempotency_key=key and f"admin:{key}")
    if sent.duplicate:
        raise ValidationError(_("This signal was already sent. Open the form again to send another."))
    if sent.delivered:
        return _("Sent a signal on “%(token)s” to run “%(run)s”.") % {"token": token, "run": sent.run_id}
    return _("Sent a signal on “%(token)s”. It is buffered until a run takes it.") % {"token": token}


def _update(request: HttpRequest, run: Run, name: str, payload: Any, key: Any) -> str:
    result = updates.update(run.pk, name, payload, idempotency_key=key and f"admin:{key}")
    if not result.accepted:
        raise ValidationError(_("The update was rejected: %(reason)s") % {"reason": result.reason})
    return _("Sent update “%(name)s”.") % {"name": name}


def _answer(approved: bool, request: HttpRequest, run: Run, position: int, index: int) -> str:
    wait = Checkpoint.objects.filter(run=run.pk, position=position).first()
    token = dict(enumerate(approve_tokens(wait) if wait else [])).get(index)
    if token is None or not signals.answer(run.pk, position, token, {"approved": approved}):
        raise ValidationError(_("The run is no longer waiting for that answer, so nothing was sent."))
    return (_("Approved “%(token)s”.") if approved else _("Rejected “%(token)s”.")) % {"token": token}


def approve_tokens(wait: Checkpoint) -> list[str]:
    return [token for token in wording.ordinary_tokens(wait) if token.startswith("approve")]


def mint(request: HttpRequest, token: str, expires: Any, verifier: str) -> Webhook:
    Webhook().url_for(request)  # Without the route, this refuses before anything is stored.
    return webhooks.mint_webhook(token, expires=expires, verifier=verifier or None)


def _mint(request: HttpRequest, run: Run, **given: Any) -> str:
    token = mint(request, **given).signal_token
    return _("Minted a webhook for “%(token)s”. Its URL is under Webhooks.") % {"token": token}


ACTIONS = {
    "approve": Action(gettext_lazy("Approve"), "send_signal", forms.AnswerForm, partial(_answer, True), asks=False),
    "reject": Action(gettext_lazy("Reject"), "send_signal", forms.AnswerForm, partial(_answer, False), asks=False),
    "wake": Action(gettext_lazy("Wake now"), "change_run", forms.PositionForm, _wake, asks=False),
    "retry": Action(gettext_lazy("Retry"), "change_run", Form, _retry, asks=False),
    "signal": Action(gettext_lazy("Send signal"), "send_signal", forms.SignalForm, _signal),
    "update": Action(gettext_lazy("Send update"), "send_signal", forms.UpdateForm, _update),
    "mint": Action(gettext_lazy("Mint webhook"), "add_webhook", forms.MintForm, _mint),
    "cancel": Action(gettext_lazy("Cancel run"), "change_run", forms.CancelForm, _cancel),
}
