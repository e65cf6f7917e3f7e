"""The admin action that forgets a run's subject, and blanks what the admin's log says about it."""

from collections.abc import Sequence
from typing import Any

from django.contrib.admin.models import DELETION, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.db.models import Model, QuerySet
from django.forms import Form
from django.http import HttpRequest
from django.urls import reverse
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from django_durable import hooks
from django_durable.errors import ConfigError
from django_durable.features.retention import forgetting
from django_durable.features.schedules.models import Schedule
from django_durable.presentation.admin.action_view import Action, ActionResult
from django_durable.presentation.formatting import number
from django_durable.presentation.hooks import PageHooks
from django_durable.runs.batches import batches
from django_durable.runs.run_model import Run


def _subject(run: Run) -> Model:
    return forgetting.unsaved_subject(run.subject_type or "", run.subject_id or "", run.subject_db)


def _forget_precondition(run: Run) -> str:
    """Return why the run's subject cannot be forgotten, or ""."""
    if run.subject_type is None:
        return _("The run has no subject.")
    try:
        _subject(run)
    except ConfigError:
        return _("Its subject's model, %(label)s, is gone or has another kind of key.") % {"label": run.subject_type}
    return ""


def warning(run: Run) -> str:
    """Return the text that says how many runs and schedules will be deleted."""
    subject = _subject(run)
    count = len(forgetting.runs_to_delete(subject))
    schedules = Schedule.objects.for_subject(subject).count()
    text = ngettext(
        "This deletes %(count)s run for good: all there is about %(name)s %(key)s.",
        "This deletes %(count)s runs for good: all those about %(name)s %(key)s, with their descendants.",
        count,
    ) % {"count": number(count), "name": subject._meta.verbose_name, "key": run.subject_id}
    schedules_text = ngettext("%(count)s schedule goes too.", "%(count)s schedules go too.", schedules)
    return f"{text} {schedules_text % {'count': number(schedules)}}" if schedules else text


def page(run: Run, form: Form) -> dict[str, Any]:
    """Return the extra context for the confirmation page."""
    return {} if _forget_precondition(run) else {"warning": warning(run)}


def prepare(run: Run) -> dict[str, Any]:
    """On SQLite, delete most of a subject's very many runs in batches, so that the action's transaction is short."""
    subject = _subject(run)
    if not forgetting.needs_batches(subject):
        return {}
    # The entries are found through the runs, so they cannot be blanked afterwards.
    _blank_log_entries_about(subject)
    return {"already_deleted": forgetting.delete_many_in_batches(subject)}


def forget(request: HttpRequest, run: Run, already_deleted: int = 0) -> ActionResult:
    """Blank the admin's log entries about the run's subject, forget the subject, and log that this was done.

    The new entry has neither the subject's key nor a run's id, since either may name a person.
    """
    subject = _subject(run)
    _blank_log_entries_about(subject)
    count = already_deleted + forgetting.forget(subject)
    text = ngettext(
        "Forgot one %(name)s, and deleted %(count)s run.", "Forgot one %(name)s, and deleted %(count)s runs.", count
    ) % {"name": subject._meta.verbose_name, "count": number(count)}
    user: Any = request.user
    content_type = get_content_type_for_model(run)
    LogEntry.objects.create(
        user_id=user.pk, content_type=content_type, object_repr=text[:200], action_flag=DELETION, change_message=text
    )
    site = request.resolver_match.namespace if request.resolver_match else "admin"
    return ActionResult(text, url=reverse(f"{site}:django_durable_run_changelist"), is_logged=True)


def _blank_log_entries_about(subject: Model) -> None:
    """Blank the admin's log entries about the subject's runs, and about the rows that belong to them or to it."""
    for ids in batches(forgetting.runs_to_delete(subject)):
        _blank_log_entries(Run, list(ids))
        for each in hooks.of(PageHooks):
            _blank_log_entries_of(each.logged_rows_of_runs(ids))
    for each in hooks.of(PageHooks):
        _blank_log_entries_of(each.logged_rows_of_subject(subject))


def _blank_log_entries_of(querysets: Sequence[QuerySet[Any]]) -> None:
    """Blank the admin's log entries about the rows of these querysets."""
    for rows in querysets:
        _blank_log_entries(rows.model, [str(pk) for pk in rows.values_list("pk", flat=True)])


def _blank_log_entries(model: type[Model], keys: list[str]) -> None:
    """Remove the object and the message from the admin's log entries about these rows. Who acted, and when, stays."""
    for batch in batches(keys):
        entries = LogEntry.objects.filter(content_type=get_content_type_for_model(model()), object_id__in=batch)
        entries.update(object_id=None, object_repr=_("(forgotten)"), change_message="")


FORGET = Action(
    gettext_lazy("Forget subject"),
    "forget_run",
    forget,
    explanation=gettext_lazy(
        "Runs that have not ended are cancelled, and no undo step runs. Their checkpoints, approvals, webhooks and "
        "events are deleted, and their lines in the admin's log are blanked. The object itself is not deleted."
    ),
    precondition=_forget_precondition,
    warns=warning,
    page=page,
    prepare=prepare,
)
