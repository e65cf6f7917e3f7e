"""Forgetting a run's subject, in the admin's log too."""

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
from django_durable.presentation.admin.action_view import Action, Done
from django_durable.presentation.formatting import number
from django_durable.presentation.hooks import PageHooks
from django_durable.runs.batches import batches
from django_durable.runs.run_model import Run


def _subject(run: Run) -> Model:
    return forgetting.stand_in(run.subject_type or "", run.subject_id or "")


def obstacle(run: Run) -> str:
    if run.subject_type is None:
        return _("The run has no subject.")
    try:
        _subject(run)
    except ConfigError:
        return _("Its subject's model, %(label)s, is gone or has another kind of key.") % {"label": run.subject_type}
    return ""


def _runs_to_delete(subject: Model) -> list[str]:
    """The ids of its runs and of their descendants."""
    found: dict[str, None] = {}
    level = [Run.objects.for_subject(subject)]
    while ids := [pk for runs in level for pk in runs.values_list("pk", flat=True) if pk not in found]:
        found.update(dict.fromkeys(ids))
        level = [Run.objects.filter(parent__in=batch) for batch in batches(ids)]
    return list(found)


def warning(run: Run) -> str:
    subject = _subject(run)
    count, schedules = len(_runs_to_delete(subject)), Schedule.objects.for_subject(subject).count()
    text = ngettext(
        "This deletes %(count)s run for good: all there is about %(name)s %(key)s.",
        "This deletes %(count)s runs for good: all those about %(name)s %(key)s, with their descendants.",
        count,
    ) % {"count": number(count), "name": subject._meta.verbose_name, "key": run.subject_id}
    also = ngettext("%(count)s schedule goes too.", "%(count)s schedules go too.", schedules)
    return f"{text} {also % {'count': number(schedules)}}" if schedules else text


def page(run: Run, form: Form) -> dict[str, Any]:
    return {} if obstacle(run) else {"warning": warning(run)}


def forget(request: HttpRequest, run: Run) -> Done:
    """Neither the subject's key nor a run's id is logged, since either may name a person."""
    subject = _subject(run)
    for ids in batches(_runs_to_delete(subject)):
        _blank(Run, list(ids))
        for each in hooks.of(PageHooks):
            _blank_rows(each.logged_rows_of_runs(ids))
    for each in hooks.of(PageHooks):
        _blank_rows(each.logged_rows_of_subject(subject))
    count = forgetting.forget(subject)
    text = ngettext(
        "Forgot one %(name)s, and deleted %(count)s run.", "Forgot one %(name)s, and deleted %(count)s runs.", count
    ) % {"name": subject._meta.verbose_name, "count": number(count)}
    user: Any = request.user
    kind = get_content_type_for_model(run)
    LogEntry.objects.create(
        user_id=user.pk, content_type=kind, object_repr=text[:200], action_flag=DELETION, change_message=text
    )
    site = request.resolver_match.namespace if request.resolver_match else "admin"
    return Done(text, url=reverse(f"{site}:django_durable_run_changelist"), is_logged=True)


def _blank_rows(querysets: Sequence[QuerySet[Any]]) -> None:
    for rows in querysets:
        _blank(rows.model, [str(pk) for pk in rows.values_list("pk", flat=True)])


def _blank(model: type[Model], keys: list[str]) -> None:
    """Who acted, and when, stays."""
    for some in batches(keys):
        entries = LogEntry.objects.filter(content_type=get_content_type_for_model(model()), object_id__in=some)
        entries.update(object_id=None, object_repr=_("(forgotten)"), change_message="")


FORGET = Action(
    gettext_lazy("Forget subject"),
    "forget_run",
    forget,
    explanation=gettext_lazy(
        "Runs that have not ended are cancelled, and no undo step runs. Their checkpoints, approvals, webhooks and "
        "events are deleted, and their lines in the admin's log are blanked. The object itself is not deleted."
    ),
    obstacle=obstacle,
    warns=warning,
    page=page,
)
