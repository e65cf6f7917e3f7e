"""Removes what the audit trail and Django's admin log say about rows that are being forgotten."""

from collections.abc import Sequence
from typing import Any

from django.apps import apps
from django.db.models import Model, QuerySet
from django.utils.translation import gettext as _

from django_durable import hooks
from django_durable.features.audit import store as audit
from django_durable.features.retention import messages
from django_durable.presentation.hooks import PageHooks
from django_durable.runs.batches import batches
from django_durable.runs.run_model import Run


def forget_subject(subject: Model) -> None:
    """Remove the entries about the subject's own rows, such as its schedules."""
    querysets = [rows for each in hooks.of(PageHooks) for rows in each.logged_rows_of_subject(subject)]
    _forget([*querysets, messages.webhooks_about(subject)])


def forget_runs(run_ids: Sequence[str]) -> None:
    """Remove the entries about the rows that belong to the runs. A run's own audit entries are deleted with it."""
    _forget([rows for each in hooks.of(PageHooks) for rows in each.logged_rows_of_runs(run_ids)])
    _blank_admin_log(Run.unscoped.filter(pk__in=run_ids))


def _forget(querysets: Sequence[QuerySet[Any]]) -> None:
    for rows in querysets:
        audit.forget_rows(rows)
        _blank_admin_log(rows)


def _blank_admin_log(rows: QuerySet[Any]) -> None:
    """Blank the entries that releases before 0.3 wrote in the admin's log. Who acted, and when, stays."""
    if not apps.is_installed("django.contrib.admin"):
        return
    entries = apps.get_model("admin", "LogEntry").objects.filter(
        content_type__app_label="django_durable", content_type__model=rows.model._meta.model_name
    )
    for batch in batches([str(pk) for pk in rows.values_list("pk", flat=True)]):
        entries.filter(object_id__in=batch).update(object_id=None, object_repr=_("(forgotten)"), change_message="")
