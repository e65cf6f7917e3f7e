"""The pages of an action on many runs: one with their true number, one with its progress, and then its report."""

from collections.abc import Callable
from functools import partial
from typing import Any

from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.views.main import PAGE_VAR
from django.db import transaction
from django.forms import Form
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.encoding import escape_uri_path
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_durable import db
from django_durable.features.repairs import bulk
from django_durable.features.repairs.admin.bulk_actions import BULK_ACTIONS
from django_durable.features.repairs.admin.bulk_progress import BulkProgress, ListSelection, Selection
from django_durable.names import digest
from django_durable.presentation.admin import action_view, submissions
from django_durable.presentation.admin.base import ReadOnlyAdmin
from django_durable.presentation.formatting import number
from django_durable.runs.run_model import RunQuerySet

# What the list's own form says about the selection.
_SELECTING = ("action", "select_across", ACTION_CHECKBOX_NAME)
# This many failed runs, the oldest, are looked at for what the form should ask about.
_SAMPLE = 100


def unatomic(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Under ATOMIC_REQUESTS, every run that a request has repaired would stay locked until it was over."""
    return transaction.non_atomic_requests(db.alias())(lambda request, **arguments: view(request, **arguments))


def respond_to_list(admin: ReadOnlyAdmin, request: HttpRequest, runs: RunQuerySet, name: str) -> HttpResponse:
    visit = BulkView(admin, request, name, ListSelection(runs))
    return visit.go_on() or visit.ask("action", visit.sweep.counted(runs).count())


class BulkView:
    """`back` is where it ends, if not at the address that it was asked at."""

    def __init__(
        self,
        admin: ReadOnlyAdmin,
        request: HttpRequest,
        name: str,
        selection: Selection,
        back: str = "",
    ) -> None:
        action_view.require(request, BULK_ACTIONS[name].action)
        self._admin, self._request, self._name, self._selection = admin, request, name, selection
        self._remedy = BULK_ACTIONS[name]
        query = request.GET.copy()
        # As runs leave the list, a later page of it ceases to exist.
        query.pop(PAGE_VAR, None)
        self._address = f"{escape_uri_path(request.path)}?{query.urlencode()}"
        self._back = back or self._address
        self._purpose = f"django_durable.sweep {name} {digest(self._address, repr(self._posted(*_SELECTING)))}"
        agreed = BulkProgress.unsigned(request.POST.get("sweep", ""), self._purpose)
        self._data, self.sweep = request.POST if agreed else None, agreed or BulkProgress()

    def ask(self, template: str, count: int, **context: Any) -> HttpResponse:
        self.sweep.total = count
        if self._data is None:
            self.sweep.risks = self._remedy.risks(self._selection.failed(_SAMPLE))
        return self._page(template, self._form(), explanation=self._remedy.explanation, **context)

    def go_on(self) -> HttpResponse | None:
        """None until it has been agreed to."""
        sweep, form = self.sweep, self._form()
        if not form.is_valid():
            return None
        if submissions.was_made(sweep.key):
            return action_view.repeated(self._admin, self._request, self._back)
        repair = partial(self._remedy.repair, sweep=sweep, user=self._request.user, **form.cleaned_data)
        if not sweep.go_on(self._selection, repair):
            counts = {"done": number(sweep.done), "total": number(sweep.total)}
            return self._page("sweep", None, *form.fields, sweep=sweep, **counts)
        with db.transaction():
            submissions.is_first(sweep.key)
        self._report()
        return redirect(self._back)

    def _form(self) -> Form:
        return self._remedy.form(self._data, initial=self.sweep.risks)

    def _posted(self, *names: str) -> list[tuple[str, str]]:
        return [(name, value) for name in names for value in self._request.POST.getlist(name)]

    def _page(self, template: str, form: Form | None, *kept: str, **context: Any) -> HttpResponse:
        title = _counted(self._remedy.title, self.sweep.total)
        hidden = [*self._posted(*_SELECTING, *kept), ("sweep", self.sweep.signed(self._purpose))]
        context.update(title=title, submit=title, name=self._name, address=self._address, back=self._back)
        return self._admin.render(self._request, template, form, hidden=hidden, **context)

    def _report(self) -> None:
        sweep, say = self.sweep, partial(self._admin.message_user, self._request)
        if sweep.changed:
            say(_counted(self._remedy.report, sweep.changed), messages.SUCCESS)
        if rest := sweep.total - sweep.done + sweep.left.pop(str(bulk.CHANGED), 0):
            text = ngettext(
                "%(count)s run had moved on before its turn, by itself or with its parent.",
                "%(count)s runs had moved on before their turn, by themselves or with their parents.",
                rest,
            )
            say(text % {"count": number(rest)}, messages.INFO)
        for why, count in sweep.left.items():
            text = ngettext("%(count)s run was left alone. %(why)s", "%(count)s runs were left alone. %(why)s", count)
            hint = f" {_('To do it once more, give a new label.')}" if why == str(bulk.ALREADY_REWOUND) else ""
            say(text % {"count": number(count), "why": why + hint}, messages.WARNING)


def _counted(text: Any, count: int) -> str:
    return str(text % {"number": count, "count": number(count)})
