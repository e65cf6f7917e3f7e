"""What can be done to many runs at once: what is asked first, which runs are spared, and what is logged."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from django.contrib.admin.models import CHANGE, LogEntry
from django.forms import Form
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext_lazy

from django_durable.features.repairs import bulk, retries
from django_durable.features.repairs.admin import forms, run_actions
from django_durable.features.repairs.admin.bulk_progress import BulkProgress
from django_durable.features.repairs.bulk import Callbacks, Progress
from django_durable.names import digest
from django_durable.presentation.admin import submissions
from django_durable.presentation.admin.action_view import Action
from django_durable.runs.run_model import Run, RunQuerySet


class BulkAction(NamedTuple):
    """Something that an operator can do to many runs at once."""

    # The same for one run. It has the permission that this needs.
    action: Action
    # Called with a batch, the sweep, the user and the form's fields.
    repair: Callable[..., Iterator[Progress]]
    # Both take a count.
    title: Any
    report: Any
    explanation: Any
    form: type[Form] = Form
    # What some of the failed runs show to be worth asking about. The form gets it as its initial data.
    risks: Callable[[RunQuerySet], dict[str, Any]] = lambda runs: {}


def _logging(user: Any, text: Callable[[Sequence[str]], str]) -> Callable[[Sequence[str], Sequence[str]], None]:
    def record(run_ids: Sequence[str], steps: Sequence[str]) -> None:
        line = f"{text(steps)} {_('It was one of a selection.')}"
        LogEntry.objects.log_actions(user.pk, [Run(pk=each) for each in run_ids], CHANGE, line)

    return record


def _retry_risks(runs: RunQuerySet) -> dict[str, Any]:
    risks: dict[str, Any] = {}
    for run in runs.without_values():
        if (plan := run_actions.plan_forced_retry(run)).refusal:
            continue
        if plan.needs_force:
            risks["steps"] = sorted({*risks.get("steps", ()), *plan.steps})
        if "told" not in risks and retries.parent_warning(run):
            risks["told"] = True
    return risks


def _retry(
    runs: RunQuerySet, sweep: BulkProgress, user: Any, force: bool = False, children: bool = False
) -> Iterator[Progress]:
    def objection(run: Run, steps: Sequence[str]) -> str:
        # Only the steps that the form named were agreed to.
        if not set(steps) <= set(sweep.risks.get("steps", ())):
            return retries.needs_force(steps)
        if not children and (warning := retries.parent_warning(run)):
            return warning
        # A run that is blocked again bears no new time, so only a receipt can tell that it has had its retry.
        return "" if run.has_ended or submissions.is_first(digest(sweep.key, run.pk)) else str(bulk.CHANGED)

    watch = Callbacks(objection, _logging(user, run_actions.retried))
    return bulk.retry_all(sweep.not_ended_since(runs), force=force, watch=watch)


def _rewind(
    runs: RunQuerySet, sweep: BulkProgress, user: Any, to: int | str, redeliver: bool, label: str
) -> Iterator[Progress]:
    text = run_actions.rewound(to, redeliver)
    watch = Callbacks(lambda run, steps: retries.parent_warning(run), _logging(user, lambda steps: text))
    return bulk.rewind_all(runs, to, batch=bulk.batch_name(to, redeliver, label), redeliver=redeliver, watch=watch)


def _cancel(runs: RunQuerySet, sweep: BulkProgress, user: Any, compensate: bool) -> Iterator[Progress]:
    watch = Callbacks(record=_logging(user, lambda steps: run_actions.cancelled(compensate)))
    return bulk.cancel_all(runs, compensate=compensate, watch=watch)


def _dismiss(runs: RunQuerySet, sweep: BulkProgress, user: Any) -> Iterator[Progress]:
    return bulk.dismiss_all(
        sweep.not_ended_since(runs), watch=Callbacks(record=_logging(user, lambda steps: _("Dismissed.")))
    )


BULK_ACTIONS = {
    "retry": BulkAction(
        run_actions.RETRY,
        _retry,
        ngettext_lazy("Retry %(count)s run", "Retry %(count)s runs", "number"),
        ngettext_lazy("%(count)s run was retried.", "%(count)s runs were retried.", "number"),
        gettext_lazy(
            "Each run goes on from where it stopped, and steps that have completed do not run again. "
            "Fix the cause first, or they will fail again. Runs that a retry cannot help are left alone."
        ),
        forms.RetryManyForm,
        _retry_risks,
    ),
    "rewind": BulkAction(
        run_actions.REWIND,
        _rewind,
        ngettext_lazy("Rewind %(count)s run", "Rewind %(count)s runs", "number"),
        ngettext_lazy("%(count)s run was rewound.", "%(count)s runs were rewound.", "number"),
        gettext_lazy(
            "Each run goes again from the checkpoint, even if it has ended. Nothing is undone, and the steps from "
            "there on run again with new idempotency keys. Runs that have no such checkpoint are left alone."
        ),
        forms.RewindManyForm,
    ),
    "cancel": BulkAction(
        run_actions.CANCEL,
        _cancel,
        ngettext_lazy("Cancel %(count)s run", "Cancel %(count)s runs", "number"),
        ngettext_lazy("%(count)s run was told to cancel.", "%(count)s runs were told to cancel.", "number"),
        gettext_lazy("Their children are cancelled too. Runs that have ended are left alone."),
        forms.CancelForm,
    ),
    "dismiss": BulkAction(
        run_actions.DISMISS,
        _dismiss,
        ngettext_lazy("Dismiss %(count)s failure", "Dismiss %(count)s failures", "number"),
        ngettext_lazy("%(count)s failure was dismissed.", "%(count)s failures were dismissed.", "number"),
        gettext_lazy(
            "The runs stay failed, and can still be retried. They no longer need attention, unless they fail again."
        ),
    ),
}
