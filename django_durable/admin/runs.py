"""The list of runs, and the views of one run."""

from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import Q, QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.text import Truncator
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from django_durable import db
from django_durable.admin import actions, buttons, display, run_page
from django_durable.admin.base import ReadOnlyAdmin, may
from django_durable.admin.filters import AttentionFilter, WorkflowFilter
from django_durable.errors import DurableError, printable
from django_durable.models import Run, SignalWaiter, Webhook


class RunAdmin(ReadOnlyAdmin):
    list_display = ("id", "workflow_", "situation", "started")
    list_filter = (AttentionFilter, "status", WorkflowFilter)
    allowed_lookups = ("attention", "status__exact", "status", "workflow", "parent")
    search_fields = ("id",)
    search_help_text = gettext_lazy("A run's id, or a token that it waits on.")
    ordering = ("-created_at", "-id")
    actions = ("retry_selected", "cancel_selected")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Run]:
        return Run.objects.without_values()

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        if not (term := search_term.strip()):
            return queryset, False
        # An exact match uses the indexes. Only a part of an id or token has to read every row.
        hooked = Webhook.objects.filter(token=term).values_list("signal_token", flat=True)
        waiting = SignalWaiter.objects.filter(token__in=[term, *hooked]).values_list("run", flat=True)
        if (exact := queryset.filter(pk__in=[term, *waiting])).exists():
            return exact, False
        waiters = SignalWaiter.objects.filter(token__icontains=term).values("run")
        return queryset.filter(Q(pk__icontains=term) | Q(pk__in=waiters)), False

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        display.describe(rows)

    @admin.display(description=gettext_lazy("workflow"))
    def workflow_(self, run: Run) -> str:
        return run.workflow if run.version == 1 else f"{run.workflow} v{run.version}"

    @admin.display(description=gettext_lazy("status"))
    def situation(self, run: Any) -> str:
        return format_html("{} {}", run.badge, Truncator(run.situation).chars(600))

    @admin.display(description=gettext_lazy("started"))
    def started(self, run: Run) -> str:
        return display.moment(run.created_at, "SHORT_DATETIME_FORMAT")

    def has_steer_permission(self, request: HttpRequest) -> bool:
        return may(request, "change_run")

    @admin.action(description=gettext_lazy("Retry selected runs"), permissions=["steer"])
    def retry_selected(self, request: HttpRequest, queryset: QuerySet[Run]) -> None:
        self._perform_each(request, queryset.exclude(status__in=["completed", "cancelled"]), "retry")

    @admin.action(description=gettext_lazy("Cancel selected runs"), permissions=["steer"])
    def cancel_selected(self, request: HttpRequest, queryset: Any) -> HttpResponse | None:
        queryset, confirmed = queryset.unfinished(), "confirmed" in request.POST
        form = actions.ACTIONS["cancel"].form(request.POST if confirmed else None)
        if form.is_valid():
            self._perform_each(request, queryset, "cancel", **form.cleaned_data)
            return None
        count = queryset.count()
        title = ngettext("Cancel %(count)d unfinished run", "Cancel %(count)d unfinished runs", count) % {
            "count": count
        }
        names = ("action", "select_across", admin.helpers.ACTION_CHECKBOX_NAME)
        hidden = [(name, value) for name in names for value in request.POST.getlist(name)]
        context = {"title": title, "hidden": [*hidden, ("confirmed", "yes")], "back": request.get_full_path()}
        return self.render(request, "action", form, name="cancel", submit=_("Cancel runs"), **context)

    def _perform_each(self, request: HttpRequest, runs: QuerySet[Run], name: str, **given: Any) -> None:
        count = 0
        for run_id in list(runs.values_list("pk", flat=True)):
            try:
                self._perform(request, Run(pk=run_id), name, given)
            except ValidationError:
                continue
            count += 1
        text = ngettext("%(count)d run was changed.", "%(count)d runs were changed.", count) % {"count": count}
        self.message_user(request, text, messages.SUCCESS if count else messages.WARNING)

    def _perform(self, request: HttpRequest, run: Run, name: str, given: dict[str, Any]) -> str:
        try:
            with db.transaction():
                done = actions.ACTIONS[name].perform(request, run, **given)
                self.log_change(request, run, done)
        except DurableError as error:
            raise ValidationError(printable(str(error))) from error
        return done

    def get_urls(self) -> list[URLPattern]:
        return [self.route("<str:object_id>/do/<slug:name>/", self.action_view, "do"), *super().get_urls()]

    def action_view(self, request: HttpRequest, object_id: str, name: str) -> HttpResponse:
        if (action := actions.ACTIONS.get(name)) is None:
            raise Http404
        if not may(request, action.permission):
            raise PermissionDenied
        run = self.find(request, object_id)
        back, posted = self.url("change", run.pk), request.method == "POST"
        form = action.form(request.POST if posted else None, initial=buttons.initial(run, request.GET))
        if form.is_valid():
            try:
                self.message_user(request, self._perform(request, run, name, form.cleaned_data), messages.SUCCESS)
                return redirect(back)
            except ValidationError as refusal:
                form.add_error(None, [printable(each) for each in refusal.messages])
        if action.asks:
            context = {"title": action.label, "submit": action.label, "original": run, "back": back}
            return self.render(request, "action", form, name=name, **context)
        for error in form.non_field_errors():
            self.message_user(request, str(error), messages.ERROR)
        return redirect(back)

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        run = self.find(request, object_id)
        if request.method not in ("GET", "HEAD"):
            return HttpResponseNotAllowed(["GET"])
        return self.render(request, "run", **run_page.context(request, self.admin_site, run))
