"""The Overview, the page of one group of failures, and the two things that can be done to a group."""

from collections import deque
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_durable import db
from django_durable.admin import display
from django_durable.admin.base import ReadOnlyAdmin, may
from django_durable.admin.overview import page, words
from django_durable.admin.overview.sweeps import REMEDIES, Selection, Sweep
from django_durable.client import failures
from django_durable.client.failures import Failure
from django_durable.models import Run
from django_durable.names import could_be_stored

_LISTED = 20


class OverviewAdmin(ReadOnlyAdmin):
    class Media:
        css = {"all": ["django_durable/overview.css"]}

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return may(request, "view_run") or may(request, "change_run")

    def get_urls(self) -> list[URLPattern]:
        # Under ATOMIC_REQUESTS, every run of a sweep would stay locked until its request was over.
        sweep = transaction.non_atomic_requests(db.alias())(lambda request, name: self.sweep_view(request, name))
        return [
            self.route("", self.changelist_view, "changelist"),
            self.route("failures/", self.group_view, "group"),
            self.route("failures/<slug:name>/", sweep, "do"),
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
        if name not in REMEDIES or selection.status not in REMEDIES[name].statuses:
            raise Http404
        if not may(request, "change_run"):
            raise PermissionDenied
        purpose = f"django_durable.sweep {name} {urlencode(selection._asdict())}"
        if (sweep := Sweep.unsigned(request.POST.get("sweep", ""), purpose)) is None:
            return self._ask(request, selection, name, purpose)
        if sweep.go_on(selection, REMEDIES[name], request.user):
            self._report(request, name, sweep)
            return redirect(self.url("changelist"))
        counts = {"done": words.number(sweep.done), "total": words.number(sweep.total)}
        title = _title(name, sweep.total)
        return self._render(request, "progress", title=title, sweep=sweep, signed=sweep.signed(purpose), **counts)

    def _ask(self, request: HttpRequest, selection: Selection, name: str, purpose: str) -> HttpResponse:
        sweep = Sweep(0)
        if (group := self._group(selection)) is None:
            return self._nothing_left(request)
        sweep.total = group["count"]
        title = _title(name, sweep.total)
        return self._render(request, "group", title=title, name=name, signed=sweep.signed(purpose), **group)

    def _selection(self, request: HttpRequest) -> Selection:
        if not self.has_view_permission(request):
            raise PermissionDenied
        selection = Selection(*(request.GET.get(name, "") for name in Selection._fields))
        if selection.status not in failures.STATUSES or not all(map(could_be_stored, selection)):
            raise Http404(_("There is no such group of failures."))
        return selection

    def _group(self, selection: Selection) -> dict[str, Any] | None:
        """It reads all of the workflow's failures, since what is agreed to must be the true count."""
        newest = deque[tuple[int, Failure]](enumerate(selection.members(), 1), _LISTED)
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

    def _report(self, request: HttpRequest, name: str, sweep: Sweep) -> None:
        if count := sweep.changed:
            done = {
                "retry": ngettext("%(count)s run was retried.", "%(count)s runs were retried.", count),
                "dismiss": ngettext("%(count)s failure was dismissed.", "%(count)s failures were dismissed.", count),
            }
            self.message_user(request, done[name] % {"count": words.number(count)}, messages.SUCCESS)
        elif not sweep.left:
            self.message_user(request, _("Those runs had already been dealt with. Nothing was done again."))
        for why, count in sweep.left.items():
            text = ngettext("%(count)s run was left alone. %(why)s", "%(count)s runs were left alone. %(why)s", count)
            self.message_user(request, text % {"count": words.number(count), "why": why}, messages.WARNING)

    def _render(self, request: HttpRequest, template: str, **context: Any) -> HttpResponse:
        return self.render(request, f"overview/{template}", may_act=may(request, "change_run"), **context)


def _title(kind: str, count: int) -> str:
    return {
        "failed": ngettext("%(count)s failed run", "%(count)s failed runs", count),
        "blocked": ngettext("%(count)s blocked run", "%(count)s blocked runs", count),
        "retry": ngettext("Retry %(count)s run", "Retry %(count)s runs", count),
        "dismiss": ngettext("Dismiss %(count)s failure", "Dismiss %(count)s failures", count),
    }[kind] % {"count": words.number(count)}
