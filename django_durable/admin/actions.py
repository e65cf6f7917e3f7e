"""What an operator can do to one run. A line in ACTIONS gives it a button, a page, and all that acting.py does."""

from functools import partial
from typing import Any

from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_durable import db
from django_durable.admin import forgetting, forms, obstacles, repairing
from django_durable.admin.acting import Action, Done
from django_durable.client import failures, runs, signals, updates, webhooks
from django_durable.describe import wording
from django_durable.models import Checkpoint, Run, SignalWaiter, Webhook
from django_durable.store import repairs
from django_durable.store.webhooks import list_with


def _cancel(request: HttpRequest, run: Run, compensate: bool) -> Done:
    if compensate and run.cancelling:
        raise ValidationError(_("The run is already being cancelled, with its undo steps."))
    if not runs.cancel(run.pk, compensate=compensate):
        raise ValidationError(_("The run has ended."))
    return Done(repairing.cancelled(compensate))


def _dismiss(request: HttpRequest, run: Run) -> Done:
    if not failures.dismiss(run.pk):
        raise ValidationError(_("There is nothing to dismiss."))
    return Done(_("Dismissed."))


def _wake(request: HttpRequest, run: Run, position: int) -> Done:
    run = Run.objects.locked().named(run.pk)
    timer = run.checkpoints.filter(position=position, status__in=["sleeping", "retrying"]).first()
    if timer and (obstacle := obstacles.to_wake(run, timer, db.now())):
        raise ValidationError(obstacle)
    if not repairs.wake_now(run.pk, position):
        raise ValidationError(_("The run is no longer asleep there."))
    return Done(_("Woken."))


def waiter_on(token: str) -> Run | None:
    """The run that an action on this token affects, whichever page it is taken from."""
    run_id = SignalWaiter.objects.holder_of(token)
    return Run(pk=run_id) if run_id else None


def _signal(request: HttpRequest, run: Run, token: str, payload: Any) -> Done:
    waiter, sent = waiter_on(token), signals.signal(token, payload)
    if affected := Run(pk=sent.run_id) if sent.run_id else waiter:
        return Done(_("Sent a signal on “%(token)s” to run “%(run)s”.") % {"token": token, "run": affected}, affected)
    return Done(_("Sent a signal on “%(token)s”. It is buffered until a run takes it.") % {"token": token})


def _update(request: HttpRequest, run: Run, name: str, payload: Any) -> Done:
    result = updates.update(run.pk, name, payload)
    if not result.accepted:
        raise ValidationError(_("The update was rejected: %(reason)s") % {"reason": result.reason})
    return Done(_("Sent update “%(name)s”.") % {"name": name})


def _answer(approved: bool, request: HttpRequest, run: Run, position: int, index: int) -> Done:
    wait = Checkpoint.objects.filter(run=run.pk, position=position).first()
    token = dict(enumerate(approve_tokens(wait) if wait else [])).get(index)
    if token is not None:
        forms.check_fit(token, {"approved": approved})
    if token is None or not signals.answer(run.pk, position, token, {"approved": approved}):
        raise ValidationError(_("The run is no longer waiting for that answer."))
    return Done((_("Approved “%(token)s”.") if approved else _("Rejected “%(token)s”.")) % {"token": token})


def approve_tokens(wait: Checkpoint) -> list[str]:
    return [token for token in wording.ordinary_tokens(wait) if token.startswith("approve")]


def mint(
    request: HttpRequest, run: Run | None, token: str, expires: Any, verifier: str, raw: bool
) -> tuple[Webhook, Done]:
    Webhook().url_for(request)  # Without the route, this refuses before anything is stored.
    hook = webhooks.mint_webhook(token, expires=expires, verifier=verifier or None, raw=raw)
    affected = waiter_on(token) or run
    if shown_on := run or affected:
        list_with(hook, shown_on.pk)
    text = _("Minted a webhook for “%(token)s”. Its URL is under Webhooks.") % {"token": token}
    return hook, Done(text, affected or hook)


def _mint(request: HttpRequest, run: Run, **given: Any) -> Done:
    return mint(request, run, **given)[1]


def _answer_action(label: Any, approved: bool) -> Action:
    perform = partial(_answer, approved)
    return Action(label, "send_signal", perform, forms.AnswerForm, asks=False, obstacle=obstacles.not_listening)


# In the order of their buttons.
ACTIONS = {
    "approve": _answer_action(gettext_lazy("Approve"), True),
    "reject": _answer_action(gettext_lazy("Reject"), False),
    "wake": Action(
        gettext_lazy("Wake now"), "change_run", _wake, forms.PositionForm, asks=False, obstacle=obstacles.ended
    ),
    "retry": Action(
        gettext_lazy("Retry"),
        "change_run",
        repairing.retry,
        forms.RetryForm,
        asks=False,
        explanation=gettext_lazy("A run goes on from where it stopped. Steps that have completed do not run again."),
        obstacle=lambda run: repairs.plan_retry(run).refusal,
        warns=repairing.before_retry,
        template="retry",
        page=repairing.retry_page,
    ),
    "rewind": Action(
        gettext_lazy("Rewind"),
        "rewind_run",
        repairing.rewind,
        forms.RewindForm,
        explanation=gettext_lazy(
            "Nothing is undone. What came before the checkpoint is kept. The rest is set aside, and stays readable on "
            "the run's page. Children from there on are cancelled, and approvals and webhooks are closed."
        ),
        warns=repairing.before_rewind,
        template="rewind",
        page=repairing.rewind_page,
    ),
    "dismiss": Action(gettext_lazy("Dismiss"), "change_run", _dismiss, asks=False, obstacle=obstacles.to_dismiss),
    "signal": Action(
        gettext_lazy("Send signal"), "send_signal", _signal, forms.SignalForm, obstacle=obstacles.not_listening
    ),
    "update": Action(
        gettext_lazy("Send update"),
        "send_signal",
        _update,
        forms.UpdateForm,
        obstacle=obstacles.not_listening,
        warns=obstacles.unknown_update,
    ),
    "mint": Action(
        gettext_lazy("Mint webhook"),
        "add_webhook",
        _mint,
        forms.MintForm,
        explanation=gettext_lazy(
            "Each POST to the new URL becomes a signal on this token. Whoever has the URL can send one."
        ),
        obstacle=obstacles.not_listening,
    ),
    "cancel": Action(
        gettext_lazy("Cancel run"),
        "change_run",
        _cancel,
        forms.CancelForm,
        explanation=gettext_lazy("A cancelled run cannot be retried, and its children are cancelled too."),
        obstacle=obstacles.ended,
    ),
    "forget": Action(
        gettext_lazy("Forget subject"),
        "forget_run",
        forgetting.forget,
        explanation=gettext_lazy(
            "Runs that have not ended are cancelled, and no undo step runs. Their checkpoints, approvals, webhooks and "
            "events are deleted, and their lines in the admin's log are blanked. The object itself is not deleted."
        ),
        obstacle=forgetting.obstacle,
        warns=forgetting.warning,
        page=forgetting.page,
    ),
}
# These name a checkpoint, so buttons.py offers them beside one. Every other is offered for the run as a whole.
ON_CHECKPOINTS = ("approve", "reject", "wake")
