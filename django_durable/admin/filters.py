"""The sidebar filters of the admin's lists."""

from typing import Any

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from django_durable import db, tenancy
from django_durable.db.distinct import distinct_values
from django_durable.definition import registry
from django_durable.features.monitoring import due
from django_durable.features.monitoring.attention import needing_attention
from django_durable.names import could_be_stored
from django_durable.runs.run_model import Run

_MAX_TENANTS_LISTED = 30
_all_workflow_names = distinct_values("durable_runs", "workflow")


def workflow_names() -> list[str]:
    """Return the names of the workflows that have runs in the caller's scope."""
    names = [name for (name,) in _all_workflow_names()]
    if tenancy.scope().visible is None:
        return names
    # A tenant's runs are not indexed by workflow. The names in the code tell nothing about other tenants.
    in_code = {name for name, _version in registry.workflows}
    return sorted(in_code | {name for name in set(names) - in_code if Run.objects.filter(workflow=name).exists()})


class AttentionFilter(admin.SimpleListFilter):
    """Shows only the runs that need an operator's attention."""

    title = _("attention")
    parameter_name = "attention"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("needed", _("Needs attention"))]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return needing_attention(queryset, db.now()) if self.value() else queryset


class DueFilter(admin.SimpleListFilter):
    """Shows only the runs that wait for nothing but a worker."""

    title = _("due")
    parameter_name = "due"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("now", _("Due now"))]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(pk__in=due.run_ids(db.now())) if self.value() else queryset


class _ColumnFilter(admin.SimpleListFilter):
    """Filters by the column that `parameter_name` names."""

    parameter_name: str

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        if not could_be_stored(self.value() or ""):
            raise IncorrectLookupParameters
        return queryset.filter(**{self.parameter_name: self.value()}) if self.value() else queryset


class WorkflowFilter(_ColumnFilter):
    """Filters by workflow. Its choices are the names that the stored runs have."""

    title = _("workflow")
    parameter_name = "workflow"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [(name, name) for name in workflow_names()]


class TenantFilter(_ColumnFilter):
    """Filters by tenant. A site may have thousands, so a user who sees them all picks one in the list's column."""

    title = _("tenant")
    parameter_name = "tenant"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        visible = {each for each in tenancy.scope().visible or () if each is not None}
        names = visible if 1 < len(visible) <= _MAX_TENANTS_LISTED else set()
        chosen = self.value()
        if chosen:
            names.add(chosen)
        return [(name, name) for name in sorted(names)]
