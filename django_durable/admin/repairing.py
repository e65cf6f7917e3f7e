"""Retrying and rewinding one run: what is asked first, and what is done. The rules themselves are the store's."""

from collections.abc import Sequence
from typing import Any

from django.core.exceptions import ValidationError
from django.forms import Form
from django.http import HttpRequest
from django.utils.translation import gettext as _

from django_durable.admin.acting import Done, require_consent
from django_durable.admin.base import in_address
from django_durable.errors import clipped, printable
from django_durable.models import Run
from django_durable.store import bulk, repairs, rewinds
from django_durable.store.families import lock_for_repair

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


def before_retry(run: Run, **given: Any) -> str:
    plan, warning = repairs.plan_retry(run), ""
    if steps := bulk.step_names(plan.set_aside):
        warning = _(
            "These steps followed the failure, and may have been a refund: %(names)s. A retry sets them aside, "
            "without undoing them, and tries what failed again. They may then run a second time."
        ) % {"names": names(steps)}
    elif plan.needs_force:
        warning = _("The workflow caught the failure. A retry sets aside what followed, and tries what failed again.")
    elif plan.may_accept_arguments:
        warning = _("A retry helps only if the workflow's code has been corrected.")
    return f"{warning} {repairs.parent_warning(run)}".strip()


def retry_page(run: Run, form: Form) -> dict[str, Any]:
    plan = repairs.plan_retry(run)
    return {
        "needs_force": plan.needs_force,
        "may_accept_arguments": plan.may_accept_arguments,
        "parent": run.parent_id and in_address(run.parent_id),
    }


def retry(request: HttpRequest, run: Run, as_is: bool, accept_arguments: bool) -> Done:
    run = lock_for_repair(run.pk)
    require_consent(request, before_retry(run))
    plan = repairs.plan_retry(run)
    accepts = accept_arguments and plan.may_accept_arguments
    if not repairs.retry(run.pk, force=accepts or (plan.needs_force and not as_is)):
        raise ValidationError(repairs.plan_retry(run).refusal)
    if accepts:
        return Done(_("Retried, accepting the arguments as they are now."))
    return Done(retried([] if as_is else bulk.step_names(plan.set_aside)))


def before_rewind(run: Run, to: int | str, **given: Any) -> str:
    """It has no count, which on a busy run would change before it could be agreed to."""
    plan = rewinds.plan_rewind(run, to)
    if plan.refusal:
        return ""
    if plan.set_aside and to != rewinds.START:
        words = [_("It goes again from position %(number)d.") % {"number": plan.set_aside[0].position}]
    else:
        words = [_("It goes again from the start.")]
    if steps := bulk.step_names(plan.set_aside):
        words.append(_("These may run again, with new idempotency keys: %(names)s.") % {"names": names(steps)})
    return " ".join([*words, repairs.parent_warning(run)]).strip()


def rewind_page(run: Run, form: Form) -> dict[str, Any]:
    if form.is_bound and not form.is_valid():
        return {}
    to = form.cleaned_data["to"] if form.is_bound else bulk.read_target(form["to"].initial)
    plan = rewinds.plan_rewind(run, to)
    return {
        "refusal": printable(plan.refusal),
        "warning": before_rewind(run, to),
        "doomed": plan.set_aside[:_LISTED],
        "count": len(plan.set_aside),
        "more": len(plan.set_aside[_LISTED:]),
    }


def rewind(request: HttpRequest, run: Run, to: int | str, redeliver: bool) -> Done:
    run = lock_for_repair(run.pk)
    if refusal := rewinds.plan_rewind(run, to).refusal:
        raise ValidationError(refusal)
    require_consent(request, before_rewind(run, to))
    rewinds.rewind(run.pk, to, redeliver=redeliver)
    return Done(rewound(to, redeliver))
