"""The Overview, the page of one group of failures, and the two things that can be done to a group."""

from collections import deque
from typing import Any
from urllib.parse import urlencode

from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_durable.features.monitoring import failure_groups
from django_durable.features.monitoring.admin import page, words
from django_durable.features.monitoring.admin.selection import FailureSelection
from django_durable.features.monitoring.failure_groups import FailedRun
from django_durable.features.repairs.admin import bulk_views
from django_durable.features.repairs.admin.bulk_views import BulkView
from django_durable.names import could_be_stored
from django_durable.presentation.admin import display
from django_durable.presentation.admin.base import ReadOnlyAdmin, may
from django_durable.runs.run_model import Run

_LISTED = 20


class OverviewAdmin(ReadOnlyAdmin):
    class Media:
        css = {"all": ["django_durable/overview.css"]}

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return may(request, "view_run") or may(request, "change_run")

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("", self.changelist_view, "changelist"),
            self.route("failures/", self.group_view, "group"),
            self.route("failures/<slug:name>/", bulk_views.unatomic(self.sweep_view), "do"),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        return self._render(request, "index", **page.context(self.admin_site, exact="exact" in request.GET))

    def group_view(self, request: HttpRequest) -> HttpResponse:
        selection = self._selection(request)
        if (group := self._group(selection)) is None:
            return self._nothing_left(request)
        return self._render(request, "group", title=_title(selection.status, group["count"]), **group)

    def sweep_view(self, request: HttpRequest, name: str) -> HttpResponse:
        selection = self._selection(request)
        if name != "retry" and (name, selection.status) != ("dismiss", "failed"):
            raise Http404
        visit = BulkView(self, request, name, selection, self.url("changelist"))
        if response := visit.go_on():
            return response
        if (group := self._group(selection)) is None:
            return self._nothing_left(request)
        return visit.ask("overview/group", **group)

    def _selection(self, request: HttpRequest) -> FailureSelection:
        if not self.has_view_permission(request):
            raise PermissionDenied
        selection = FailureSelection(*(request.GET.get(name, "") for name in FailureSelection._fields))
        if selection.status not in failure_groups.STATUSES or not all(map(could_be_stored, selection)):
            raise Http404(_("There is no such group of failures."))
        return selection

    def _group(self, selection: FailureSelection) -> dict[str, Any] | None:
        """It reads all of the workflow's failures, since what is agreed to must be the true count."""
        newest = deque[tuple[int, FailedRun]](enumerate(selection.members(), 1), _LISTED)
        if not newest:
            return None
        count, example = newest[-1]
        runs = list(Run.objects.filter(pk__in=[each.run_id for _count, each in newest]).without_values().newest_first())
        display.describe(runs)
        return {
            "selection": selection,
            "query": urlencode(selection._asdict()),
            "count": count,
            "step": example.step,
            "error": words.error(example.error),
            "runs": runs,
            "has_more": count > len(newest),
        }

    def _nothing_left(self, request: HttpRequest) -> HttpResponse:
        self.message_user(request, _("None of those runs needs attention any more. Nothing was changed."))
        return redirect(self.url("changelist"))

    def _render(self, request: HttpRequest, template: str, **context: Any) -> HttpResponse:
        return self.render(request, f"overview/{template}", may_act=may(request, "change_run"), **context)


def _title(kind: str, count: int) -> str:
    return {
        "failed": ngettext("%(count)s failed run", "%(count)s failed runs", count),
        "blocked": ngettext("%(count)s blocked run", "%(count)s blocked runs", count),
    }[kind] % {"count": words.number(count)}
