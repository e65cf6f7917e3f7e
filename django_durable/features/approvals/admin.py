"""The page on which an approval is decided or withdrawn."""

from typing import Any

from django.contrib import messages
from django.contrib.admin.helpers import AdminForm
from django.core.exceptions import ValidationError
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils.http import urlencode
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_durable import db
from django_durable.features.approvals import display_names, inbox, voting, wording
from django_durable.features.approvals.api import withdraw
from django_durable.features.approvals.inbox import InboxAdmin
from django_durable.features.approvals.models import Approval, Vote
from django_durable.features.approvals.voting import Ballot, NotRecorded
from django_durable.presentation.admin import action_view, display
from django_durable.presentation.admin.action_view import Action, ActionResult, ActionView
from django_durable.presentation.admin.base import may
from django_durable.presentation.scoped_views import rendered


def _withdraw(request: HttpRequest, approval: Approval) -> ActionResult:
    if not withdraw(approval.pk):
        raise ValidationError(_("It was decided first."))
    return ActionResult(_("Withdrew “%(title)s”.") % {"title": approval.title})


def _why_not_open(approval: Approval) -> str:
    """Return why the approval cannot be withdrawn, or "" if it is open."""
    return "" if approval.status_at(db.now()) == "open" else _("This approval is no longer open.")


_WITHDRAW = Action(
    gettext_lazy("Withdraw"),
    "change_run",
    _withdraw,
    explanation=gettext_lazy("Nobody will be able to decide it. Its run goes on, and gets ApprovalClosedError."),
    precondition=_why_not_open,
)


class ApprovalAdmin(InboxAdmin):
    """Adds to the inbox the pages that decide and withdraw one approval."""

    def get_urls(self) -> list[URLPattern]:
        patterns = super().get_urls()
        for each in patterns:
            if each.name == "django_durable_approval_change":
                each.callback = voting.noting_lost_votes(each.callback)
        return [self.route("<str:object_id>/withdraw/", self.withdraw_view, "withdraw"), *patterns]

    def withdraw_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        action_view.require(request, _WITHDRAW)
        approval = self.find(request, object_id)
        return ActionView(self, request, "withdraw", _WITHDRAW, approval, self.url("change", approval.pk)).respond()

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        """Show the approval, and record the vote that a POST carries."""
        try:
            approval = self.find(request, object_id)
        except Http404:
            return self._deny(request, object_id)
        with voting.as_its_tenant(approval, request.user):
            return rendered(self._respond(request, approval))

    def _respond(self, request: HttpRequest, approval: Approval) -> HttpResponse:
        posted = request.POST if request.method == "POST" else None
        ballot = Ballot(approval, request.user, posted)
        if posted is not None and self._submit(request, ballot):
            return redirect(voting.unmarked_path(request))
        lost_vote = voting.lost_vote(request, ballot)
        if lost_vote:
            self._message_once(request, lost_vote, messages.ERROR)
        fields: Any = [(None, {"fields": ["comment"]})]
        context = {
            "title": approval.title,
            "badge": inbox.approval_badge(approval, ballot.now),
            "notice": wording.verdict(approval) or ballot.notice,
            "details": [*wording.rows(approval.details, _("Details")), *self._facts(request, approval, ballot.now)],
            "votes": [_vote_rows(approval, each, ballot.now) for each in approval.votes.all()],
            "comment": ballot.form is not None and AdminForm(ballot.comment_form, fields, {}),  # type: ignore[arg-type]
            **self._links(request, ballot),
        }
        return self.render(request, "approval", ballot.form, **context)

    def _deny(self, request: HttpRequest, object_id: str) -> HttpResponse:
        """Return the page for an approval that does not exist, or that this user may not see."""
        context, status = voting.denial(request, object_id)
        response = self.render(request, "approval_not_found", inbox_url=self.url("changelist"), **context)
        response.status_code = status
        return response

    def _submit(self, request: HttpRequest, ballot: Ballot) -> bool:
        """Record and log the posted vote, and tell the user the result. Return False if the forms have errors."""
        try:
            with db.transaction():
                if not ballot.submit():
                    return False
                if not ballot.is_repeat:
                    text = _("Approved.") if ballot.approves else _("Rejected.")
                    self.describe("decide", [ballot.approval], text)
        except NotRecorded as refusal:
            self._message_once(request, str(refusal), messages.ERROR)
        else:
            done = _("You approved “%(title)s”.") if ballot.approves else _("You rejected “%(title)s”.")
            self._message_once(request, done % {"title": ballot.approval.title}, messages.SUCCESS)
        return True

    def _message_once(self, request: HttpRequest, text: str, level: int) -> None:
        """Add a message unless it is queued already, as the first click's message is after a double click."""
        queued: Any = messages.get_messages(request)
        if not any(each.message == text for each in queued):
            self.message_user(request, text, level)
        queued.used = False

    def _links(self, request: HttpRequest, ballot: Ballot) -> dict[str, str]:
        """Return the URLs that apply: to withdraw, and, if the user cannot vote, to the inbox and its next approval."""
        links = {}
        filters = request.GET.get("_changelist_filters", "")
        if may(request, _WITHDRAW.permission) and not _why_not_open(ballot.approval):
            links["withdraw_url"] = f"{self.url('withdraw', ballot.approval.pk)}?key={action_view.new_key()}"
        if ballot.form is None:
            links["inbox_url"] = f"{self.url('changelist')}?{filters}".removesuffix("?")
            next_approval = self.next_in_inbox(request)
            if next_approval:
                query = f"?{urlencode({'_changelist_filters': filters})}" if filters else ""
                links["next_url"] = self.url("change", next_approval.pk) + query
        return links

    def _facts(self, request: HttpRequest, approval: Approval, now: int) -> list[tuple[str, str]]:
        """Return the label and value of each fact about the approval that this user may see."""
        status = approval.status_at(now)
        sees_all = may(request, "view_approval")
        deadline = display.when(approval.expires_at, now)
        facts = [
            (_("Requested"), display.when(approval.created_at, now)),
            (_("Expires"), deadline if status == "open" else ""),
            (_("Expired"), deadline if status == "expired" else ""),
            (_("Quorum"), wording.tally(approval)),
            (_("Addressed to"), display_names.approvers(approval) if sees_all else ""),
            (_("Excluded"), display_names.excluded(approval) if sees_all else ""),
            (_("Run"), display.run_link(self.admin_site, approval.run_id) if may(request, "view_run") else ""),
        ]
        return [each for each in facts if each[1]]


def _vote_rows(approval: Approval, vote: Vote, now: int) -> list[tuple[str, str]]:
    """Return the labels and values that show one vote."""
    rows = [
        (_("Approved by") if vote.approved else _("Rejected by"), vote.username),
        (_("Decided"), display.when(vote.decided_at, now)),
        (_("Comment"), vote.comment),
    ]
    return [*(each for each in rows if each[1]), *display_names.answers(approval, vote)]
