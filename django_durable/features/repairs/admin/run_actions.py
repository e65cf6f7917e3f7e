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
from django_durable.presentation.admin.action_view import Action, ActionResult, require_consent
from django_durable.presentation.admin.base import quote_pk
from django_durable.presentation.admin.forms import PositionForm
from django_durable.presentation.admin.preconditions import ended
from django_durable.runs import endings
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import Run
from django_durable.runs.undo import Undo

# How many of the checkpoints that a rewind would set aside are listed on its page.
_LISTED = 20


def _join_names(steps: Sequence[str]) -> str:
    """Join the names of steps for a message, clipping a long list."""
    return clipped(", ".join(steps), 1000)


def retried(steps: Sequence[str]) -> str:
    """Return the message for a retry that set these steps aside."""
    return _("Retried, setting aside: %(names)s.") % {"names": _join_names(steps)} if steps else _("Retried.")


def rewound(to: int | str, redeliver: bool) -> str:
    """Return the message for a rewind."""
    text = _("Rewound to position %(to)s.") if isinstance(to, int) else _("Rewound to “%(to)s”.")
    return text % {"to": to} + ("" if redeliver else f" {_('Signals are not offered again.')}")


def plan_forced_retry(run: Run) -> RepairPlan:
    """Return the plan that the admin shows. It never refuses a retry for lack of force, but asks."""
    return plans.plan(run, Retry(force=True))


def retry_warning(run: Run, **given: Any) -> str:
    """Return the warning that the operator must confirm before a retry, or ""."""
    plan = plan_forced_retry(run)
    steps = plan.steps
    warning = ""
    if steps:
        warning = _(
            "These steps followed the failure, and may have been a refund: %(names)s. A retry sets them aside, "
            "without undoing them, and tries what failed again. They may then run a second time."
        ) % {"names": _join_names(steps)}
    elif plan.needs_force:
        warning = _("The workflow caught the failure. A retry sets aside what followed, and tries what failed again.")
    elif plan.may_accept_arguments:
        warning = _("A retry helps only if the workflow's code has been corrected.")
    return f"{warning} {retries.parent_warning(run)}".strip()


def retry_page(run: Run, form: Form) -> dict[str, Any]:
    """Return the extra context for the retry page."""
    plan = plan_forced_retry(run)
    return {
        "needs_force": plan.needs_force,
        "may_accept_arguments": plan.may_accept_arguments,
        "parent": run.parent_id and quote_pk(run.parent_id),
    }


def retry(request: HttpRequest, run: Run, as_is: bool, accept_arguments: bool) -> ActionResult:
    """Lock the run, check that the operator has confirmed the current warning, and retry the run."""
    run = lock_for_repair(run.pk)
    require_consent(request, retry_warning(run))
    forced = plan_forced_retry(run)
    accepts = accept_arguments and forced.may_accept_arguments
    # By now the operator has agreed to set aside whatever followed the failure.
    force = accepts or (forced.needs_force and not as_is)
    plan = plans.apply(run.pk, Retry(force=force, as_is=as_is))
    if plan.refusal:
        raise ValidationError(plan.refusal)
    return ActionResult(_("Retried, accepting the arguments as they are now.") if accepts else retried(plan.steps))


def rewind_warning(run: Run, to: int | str, **given: Any) -> str:
    """Return the warning that the operator must confirm before a rewind, or "" if the rewind is refused.

    The warning has no count of checkpoints, because on a busy run the count would change before it could be confirmed.
    """
    plan = plans.plan(run, Rewind(to))
    if plan.refusal:
        return ""
    if plan.set_aside and to != rewinds.START:
        target = rewinds.find_target(plan.set_aside, to).position
        sentences = [_("It goes again from position %(number)d.") % {"number": target}]
        if plan.set_aside[0].position < target:
            text = _(
                "Calls in other branches that ended after that one are set aside too, even if their positions are "
                "lower. The first is at position %(number)d."
            )
            sentences.append(text % {"number": plan.set_aside[0].position})
    else:
        sentences = [_("It goes again from the start.")]
    steps = plan.steps
    if steps:
        sentences.append(
            _("These may run again, with new idempotency keys: %(names)s.") % {"names": _join_names(steps)}
        )
    return " ".join([*sentences, retries.parent_warning(run)]).strip()


def rewind_page(run: Run, form: Form) -> dict[str, Any]:
    """Return the extra context for the rewind page, which previews what would be set aside."""
    if form.is_bound and not form.is_valid():
        return {}
    to = form.cleaned_data["to"] if form.is_bound else bulk.parse_target(form["to"].initial)
    plan = plans.plan(run, Rewind(to))
    return {
        "refusal": printable(plan.refusal),
        "warning": rewind_warning(run, to),
        "removed": plan.set_aside[:_LISTED],
        "count": len(plan.set_aside),
        "more": len(plan.set_aside[_LISTED:]),
    }


def rewind(request: HttpRequest, run: Run, to: int | str, redeliver: bool) -> ActionResult:
    """Lock the run, check that the operator has confirmed the current warning, and rewind the run."""
    run = lock_for_repair(run.pk)
    require_consent(request, rewind_warning(run, to))
    refusal = plans.apply(run.pk, Rewind(to, redeliver)).refusal
    if refusal:
        raise ValidationError(refusal)
    return ActionResult(rewound(to, redeliver))


def _dismiss_precondition(run: Run) -> str:
    """Return why the run cannot be dismissed, or ""."""
    if run.callback_error:
        return ""
    if run.status != "failed":
        return ended(run) or _("The run has not failed.")
    return _("Its failure has been dismissed.") if run.acknowledged == Run.DISMISSED else ""


def why_not_wakeable(run: Run, timer: Checkpoint, now: int) -> str:
    """Return why the run cannot be woken from this sleep or backoff, or ""."""
    if timer.wake_at and instants.from_datetime(timer.wake_at) <= now:
        return _("It is already due, and waits for a worker.")
    if run.status != "suspended":
        return _("Only a suspended run can be woken, and this one is %(status)s.") % {"status": run.status}
    return ""


def undo_for(run: Run, skip_undo: bool) -> Undo:
    """Return whether a cancel from the admin runs the undo steps of this run, and of its children."""
    if skip_undo:
        return Undo.NONE
    # A run of format 1 or 2 has not recorded whether it has undo steps.
    is_unknown = run.format < 3 and (run.status != "pending" or run.checkpoints.exists())
    return Undo.ALL if is_unknown else Undo.REGISTERED


def cancel(request: HttpRequest, run: Run, skip_undo: bool) -> ActionResult:
    if run.cancelling and not skip_undo:
        raise ValidationError(_("The run is already being cancelled, with its undo steps."))
    if not endings.cancel(run.pk, undo_for(run, skip_undo)):
        raise ValidationError(_("The run has ended."))
    is_undoing = Run.objects.filter(pk=run.pk).unfinished().exists()
    return ActionResult(
        _("Asked it to run its undo steps, and then to be cancelled.") if is_undoing else _("Cancelled.")
    )


def dismiss(request: HttpRequest, run: Run) -> ActionResult:
    if not api.dismiss(run.pk):
        raise ValidationError(_("There is nothing to dismiss."))
    return ActionResult(_("Dismissed."))


def wake(request: HttpRequest, run: Run, position: int) -> ActionResult:
    """End the run's sleep, or its step's backoff, at `position` now."""
    run = Run.objects.locked().named(run.pk)
    timer = run.checkpoints.filter(position=position, status__in=["sleeping", "retrying"]).first()
    refusal = why_not_wakeable(run, timer, db.now()) if timer else ""
    if refusal:
        raise ValidationError(refusal)
    if not retries.wake_now(run.pk, position):
        raise ValidationError(_("The run is no longer asleep there."))
    return ActionResult(_("Woken."))


WAKE = Action(
    gettext_lazy("Wake now"),
    "change_run",
    wake,
    PositionForm,
    asks=False,
    precondition=preconditions.ended,
)


RETRY = Action(
    gettext_lazy("Retry"),
    "change_run",
    retry,
    RetryForm,
    asks=False,
    explanation=gettext_lazy("A run goes on from where it stopped. Steps that have completed do not run again."),
    precondition=lambda run: plan_forced_retry(run).refusal,
    warns=retry_warning,
    template="retry",
    asks_reason=True,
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
    warns=rewind_warning,
    asks_reason=True,
    template="rewind",
    page=rewind_page,
)


DISMISS = Action(gettext_lazy("Dismiss"), "change_run", dismiss, asks=False, precondition=_dismiss_precondition)


CANCEL = Action(
    gettext_lazy("Cancel run"),
    "change_run",
    cancel,
    CancelForm,
    explanation=gettext_lazy("A cancelled run cannot be retried, and its children are cancelled too."),
    precondition=preconditions.ended,
    asks_reason=True,
)
