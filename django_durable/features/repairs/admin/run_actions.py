"""The admin's actions that repair one run: what each asks first, and what it does."""

from collections.abc import Sequence
from typing import Any

from django.core.exceptions import ValidationError
from django.forms import Form
from django.http import HttpRequest
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_durable import db, instants
from django_durable.errors import clipped, printable
from django_durable.features.repairs import api, bulk, plans, retries, rewinds
from django_durable.features.repairs.admin.forms import CancelForm, RetryForm, RewindForm
from django_durable.features.repairs.locks import lock_for_repair
from django_durable.features.repairs.types import RepairPlan, Retry, Rewind
from django_durable.presentation.admin import preconditions
from django_durable.presentation.admin.action_view import Action, Done, require_consent
from django_durable.presentation.admin.base import in_address
from django_durable.presentation.admin.forms import PositionForm
from django_durable.presentation.admin.preconditions import ended
from django_durable.runs import api as run_api
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import Run

# Of the checkpoints that a rewind would set aside, this many are listed.
_LISTED = 20


def names(steps: Sequence[str]) -> str:
    return clipped(", ".join(steps), 1000)


def retried(steps: Sequence[str]) -> str:
    return _("Retried, setting aside: %(names)s.") % {"names": names(steps)} if steps else _("Retried.")


def rewound(to: int | str, redeliver: bool) -> str:
    text = _("Rewound to position %(to)s.") if isinstance(to, int) else _("Rewound to “%(to)s”.")
    return text % {"to": to} + ("" if redeliver else f" {_('Signals are not offered again.')}")


def cancelled(compensate: bool) -> str:
    return _("Asked it to run its undo steps, and then to be cancelled.") if compensate else _("Cancelled.")


def plan_forced_retry(run: Run) -> RepairPlan:
    """Return the plan that the admin shows. It never refuses a retry for lack of force, but asks."""
    return plans.plan(run, Retry(force=True))


def before_retry(run: Run, **given: Any) -> str:
    plan, warning = plan_forced_retry(run), ""
    if steps := plan.steps:
        warning = _(
            "These steps followed the failure, and may have been a refund: %(names)s. A retry sets them aside, "
            "without undoing them, and tries what failed again. They may then run a second time."
        ) % {"names": names(steps)}
    elif plan.needs_force:
        warning = _("The workflow caught the failure. A retry sets aside what followed, and tries what failed again.")
    elif plan.may_accept_arguments:
        warning = _("A retry helps only if the workflow's code has been corrected.")
    return f"{warning} {retries.parent_warning(run)}".strip()


def retry_page(run: Run, form: Form) -> dict[str, Any]:
    plan = plan_forced_retry(run)
    return {
        "needs_force": plan.needs_force,
        "may_accept_arguments": plan.may_accept_arguments,
        "parent": run.parent_id and in_address(run.parent_id),
    }


def retry(request: HttpRequest, run: Run, as_is: bool, accept_arguments: bool) -> Done:
    run = lock_for_repair(run.pk)
    require_consent(request, before_retry(run))
    forced = plan_forced_retry(run)
    accepts = accept_arguments and forced.may_accept_arguments
    # By now the operator has agreed to set aside whatever followed the failure.
    force = accepts or (forced.needs_force and not as_is)
    plan = plans.apply(run.pk, Retry(force=force, as_is=as_is))
    if plan.refusal:
        raise ValidationError(plan.refusal)
    return Done(_("Retried, accepting the arguments as they are now.") if accepts else retried(plan.steps))


def before_rewind(run: Run, to: int | str, **given: Any) -> str:
    """It has no count, which on a busy run would change before it could be agreed to."""
    plan = plans.plan(run, Rewind(to))
    if plan.refusal:
        return ""
    if plan.set_aside and to != rewinds.START:
        words = [_("It goes again from position %(number)d.") % {"number": plan.set_aside[0].position}]
    else:
        words = [_("It goes again from the start.")]
    if steps := plan.steps:
        words.append(_("These may run again, with new idempotency keys: %(names)s.") % {"names": names(steps)})
    return " ".join([*words, retries.parent_warning(run)]).strip()


def rewind_page(run: Run, form: Form) -> dict[str, Any]:
    if form.is_bound and not form.is_valid():
        return {}
    to = form.cleaned_data["to"] if form.is_bound else bulk.read_target(form["to"].initial)
    plan = plans.plan(run, Rewind(to))
    return {
        "refusal": printable(plan.refusal),
        "warning": before_rewind(run, to),
        "removed": plan.set_aside[:_LISTED],
        "count": len(plan.set_aside),
        "more": len(plan.set_aside[_LISTED:]),
    }


def rewind(request: HttpRequest, run: Run, to: int | str, redeliver: bool) -> Done:
    run = lock_for_repair(run.pk)
    require_consent(request, before_rewind(run, to))
    refusal = plans.apply(run.pk, Rewind(to, redeliver)).refusal
    if refusal:
        raise ValidationError(refusal)
    return Done(rewound(to, redeliver))


def to_dismiss(run: Run) -> str:
    if run.status != "failed":
        return ended(run) or _("The run has not failed.")
    return _("Its failure has been dismissed.") if run.acknowledged == Run.DISMISSED else ""


def to_wake(run: Run, timer: Checkpoint, now: int) -> str:
    if timer.wake_at and instants.from_datetime(timer.wake_at) <= now:
        return _("It is already due, and waits for a worker.")
    if run.status != "suspended":
        return _("Only a suspended run can be woken, and this one is %(status)s.") % {"status": run.status}
    return ""


def cancel(request: HttpRequest, run: Run, compensate: bool) -> Done:
    if compensate and run.cancelling:
        raise ValidationError(_("The run is already being cancelled, with its undo steps."))
    if not run_api.cancel(run.pk, compensate=compensate):
        raise ValidationError(_("The run has ended."))
    return Done(cancelled(compensate))


def dismiss(request: HttpRequest, run: Run) -> Done:
    if not api.dismiss(run.pk):
        raise ValidationError(_("There is nothing to dismiss."))
    return Done(_("Dismissed."))


def wake(request: HttpRequest, run: Run, position: int) -> Done:
    run = Run.objects.locked().named(run.pk)
    timer = run.checkpoints.filter(position=position, status__in=["sleeping", "retrying"]).first()
    if timer and (obstacle := to_wake(run, timer, db.now())):
        raise ValidationError(obstacle)
    if not retries.wake_now(run.pk, position):
        raise ValidationError(_("The run is no longer asleep there."))
    return Done(_("Woken."))


WAKE = Action(
    gettext_lazy("Wake now"),
    "change_run",
    wake,
    PositionForm,
    asks=False,
    obstacle=preconditions.ended,
)


RETRY = Action(
    gettext_lazy("Retry"),
    "change_run",
    retry,
    RetryForm,
    asks=False,
    explanation=gettext_lazy("A run goes on from where it stopped. Steps that have completed do not run again."),
    obstacle=lambda run: plan_forced_retry(run).refusal,
    warns=before_retry,
    template="retry",
    page=retry_page,
)


REWIND = Action(
    gettext_lazy("Rewind"),
    "rewind_run",
    rewind,
    RewindForm,
    explanation=gettext_lazy(
        "Nothing is undone. What came before the checkpoint is kept. The rest is set aside, and stays readable on "
        "the run's page. Children from there on are cancelled, and approvals and webhooks are closed."
    ),
    warns=before_rewind,
    template="rewind",
    page=rewind_page,
)


DISMISS = Action(gettext_lazy("Dismiss"), "change_run", dismiss, asks=False, obstacle=to_dismiss)


CANCEL = Action(
    gettext_lazy("Cancel run"),
    "change_run",
    cancel,
    CancelForm,
    explanation=gettext_lazy("A cancelled run cannot be retried, and its children are cancelled too."),
    obstacle=preconditions.ended,
)
