"""The inbox, and the page on which an approval is decided."""

from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import AdminForm
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import QuerySet
from django.forms import Form
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.text import capfirst
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_durable import db
from django_durable.admin import display
from django_durable.admin.base import ReadOnlyAdmin, may
from django_durable.admin.filters import InboxFilter
from django_durable.admin.forms import CommentForm
from django_durable.client.approvals import closed_reason, decide
from django_durable.errors import ApprovalClosedError, DurableError, printable
from django_durable.models import Approval


class ApprovalAdmin(ReadOnlyAdmin):
    list_display = ("title", "status_", "requested", "outcome")
    list_filter = (InboxFilter,)
    allowed_lookups = ("show",)
    search_fields = ("title",)
    actions = None

    # Anyone on the staff has an inbox. What is in it is a matter for get_queryset().
    def has_module_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.admin_site.has_permission(request)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Approval]:
        approvals = Approval.objects.defer("details", "data")
        return approvals if may(request, "view_approval") else approvals.addressed_to(request.user)

    def get_ordering(self, request: HttpRequest) -> list[Any]:
        return ["-created_at", "-id"] if request.GET.get("show") else ["created_at", "id"]

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        title = _("All approvals") if request.GET.get("show") else _("Approvals waiting for you")
        return super().changelist_view(request, {"title": title, **(extra_context or {})})

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        now = db.now()
        for approval in rows:
            approval.now = now

    @admin.display(description=gettext_lazy("status"))
    def status_(self, approval: Any) -> str:
        return display.approval_badge(approval, approval.now)

    @admin.display(description=gettext_lazy("requested"))
    def requested(self, approval: Any) -> str:
        return display.when(approval.created_at, approval.now)

    @admin.display(description=gettext_lazy("deadline or decision"))
    def outcome(self, approval: Any) -> str:
        return display.decided_by(approval) or display.when(approval.expires_at, approval.now)

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        approval = self.find(request, object_id)
        may_decide = Approval.objects.filter(pk=approval.pk).addressed_to(request.user).exists()
        posted = request.POST if request.method == "POST" else None
        if posted is not None and not may_decide:
            raise PermissionDenied
        self.prepare(request, [approval])
        closed = closed_reason(approval, approval.now)
        context = {"title": approval.title, "badge": self.status_(approval), **self._facts(request, approval)}
        if closed and posted is not None:
            return self._too_late(request, closed)
        if closed or not may_decide:
            notice = display.decided_by(approval) or closed or _("You may see this, but not decide it.")
            return self.render(request, "approval", notice=notice, **context)
        try:
            form_class = approval.form_class or Form
        except DurableError as error:
            return self.render(request, "approval", notice=str(error), **context)
        form, comment = form_class(posted), CommentForm(posted)
        if posted is not None and (response := self._decide(request, approval, form, comment)):
            return response
        fields: Any = [(None, {"fields": ["comment"]})]
        return self.render(request, "approval", form, comment=AdminForm(comment, fields, {}), **context)  # type: ignore[arg-type]

    def _decide(self, request: HttpRequest, approval: Approval, form: Any, comment: CommentForm) -> HttpResponse | None:
        approved = "_approve" in request.POST
        if approved == ("_reject" in request.POST):
            form.add_error(None, _("Choose Approve or Reject."))
            return None
        if not comment.is_valid():
            return None
        data = request.POST if approval.form else None
        try:
            with db.transaction():
                decide(approval.pk, request.user, approved=approved, comment=comment.cleaned_data["comment"], data=data)
                self.log_change(request, approval, _("Approved.") if approved else _("Rejected."))
        except ApprovalClosedError as closed:
            return self._too_late(request, str(closed))
        except (DurableError, ValidationError) as error:
            if form.is_valid():
                form.add_error(None, error if isinstance(error, ValidationError) else printable(str(error)))
            return None
        done = _("You approved “%(title)s”.") if approved else _("You rejected “%(title)s”.")
        self.message_user(request, done % {"title": approval.title}, messages.SUCCESS)
        return redirect(request.path)

    def _too_late(self, request: HttpRequest, reason: str) -> HttpResponse:
        self.message_user(request, _("Your decision was not recorded. %(reason)s") % {"reason": reason}, messages.ERROR)
        return redirect(request.path)

    def _facts(self, request: HttpRequest, approval: Any) -> dict[str, Any]:
        now = approval.now
        facts = [
            (_("Requested"), display.when(approval.created_at, now)),
            (_("Expires"), "" if approval.decided_at else display.when(approval.expires_at, now)),
            (_("Addressed to"), _approvers(approval) if may(request, "view_approval") else ""),
            (_("Run"), display.run_link(self.admin_site, approval.run_id) if may(request, "view_run") else ""),
        ]
        decision = [
            (_("Decided by"), approval.username),
            (_("Decided"), display.when(approval.decided_at, now)),
            (_("Comment"), approval.comment),
        ]
        return {
            "details": [*_rows(approval.details, _("Details")), *(each for each in facts if each[1])],
            "decision": [*(each for each in decision if each[1]), *_rows(approval.data, _("Data"))],
        }


def _approvers(approval: Approval) -> str:
    """As the workflow named them, so that a misspelt group or permission can be spotted."""
    words = {"user": _("user %(name)s"), "group": _("group “%(name)s”"), "permission": _("holders of %(name)s")}
    return ", ".join(words[each.kind] % {"name": each.name} for each in approval.approvers.order_by("pk"))


def _rows(value: Any, label: str) -> list[tuple[str, str]]:
    """A dict is shown as a table, and text as text, for people who do not read JSON."""
    items = value.items() if isinstance(value, dict) else [] if value is None else [(label, value)]
    return [(printable(capfirst(key.replace("_", " "))), _plain(each)) for key, each in items]


def _plain(value: Any) -> str:
    if isinstance(value, bool):
        return _("Yes") if value else _("No")
    return "" if value is None else printable(value) if isinstance(value, str) else display.pretty(value)
