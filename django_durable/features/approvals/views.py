"""The inbox and the page of `approval.site_url`, on which an approver decides without the admin."""

import uuid
from functools import partial
from typing import Any

from django.conf import settings
from django.contrib.auth.decorators import login_required
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render, resolve_url
from django.utils.http import urlencode
from django.utils.translation import gettext as _
from django.views.decorators.cache import never_cache
from django.views.decorators.clickjacking import xframe_options_deny
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.http import require_http_methods, require_safe

from django_durable.db import columns
from django_durable.features.approvals import display_names, voting, wording
from django_durable.features.approvals.models import DEADLINE, Approval
from django_durable.features.approvals.summaries import add_summaries
from django_durable.features.approvals.voting import Ballot, NotRecorded, as_its_tenant
from django_durable.presentation.http.routing import without_atomic_requests
from django_durable.presentation.masking import masked, masker
from django_durable.presentation.scoped_views import scoped
from django_durable.runs import actors

_PAGE_SIZE = 50


@never_cache
@xframe_options_deny
@require_safe
@login_required
@partial(scoped, is_authorized=lambda request: True)
def inbox(request: HttpRequest) -> HttpResponse:
    """List the approvals that wait for the user, with the nearest deadline first."""
    # One title that cannot be decrypted must not hide the other approvals.
    with columns.placeholders():
        listed = Paginator(_waiting_for(request.user), _PAGE_SIZE).get_page(request.GET.get("page"))
        approvals = list(listed)
        add_summaries(approvals)
    mask = masker(" ".join(each.title for each in approvals))
    rows = [
        {
            "id": each.pk,
            "title": mask(each.title),
            "about": each.about,
            "deadline": each.expires_at,
            "tally": wording.tally(each),
        }
        for each in approvals
    ]
    return render(request, "django_durable/approvals.html", {"approvals": rows, "page": listed})


def _waiting_for(user: Any) -> Any:
    """Return the user's inbox in its order, without the large columns."""
    return Approval.objects.open_for(user).defer("details", "data").order_by(DEADLINE, "created_at", "id")


@voting.noting_lost_votes
@never_cache
@xframe_options_deny
@require_http_methods(["GET", "HEAD", "POST"])
@login_required
@csrf_protect
@partial(scoped, is_authorized=lambda request: True)
def page(request: HttpRequest, approval_id: uuid.UUID) -> HttpResponse:
    """Show an approval to one of its approvers, and record the vote that a POST carries."""
    approval = Approval.objects.addressed_to(request.user).filter(pk=approval_id).first()
    if approval is None:
        login_url = f"{resolve_url(settings.LOGIN_URL)}?{urlencode({'next': request.path})}"
        context, status = voting.denial(request, approval_id)
        context["login_url"] = login_url
        return render(request, "django_durable/approval_not_found.html", context, status=status)
    with as_its_tenant(approval, request.user), actors.acting("http", request.user):
        return _respond(request, approval)


def _respond(request: HttpRequest, approval: Approval) -> HttpResponse:
    posted = request.POST if request.method == "POST" else None
    ballot = Ballot(approval, request.user, posted)
    refusal = voting.lost_vote(request, ballot)
    try:
        if posted is not None and ballot.submit():
            return redirect(request.path)
    except NotRecorded as error:
        ballot = Ballot(Approval.objects.filter(pk=approval.pk).first() or approval, request.user)
        refusal = str(error)
    next_id = None if ballot.form is not None else _waiting_for(request.user).values_list("pk", flat=True).first()
    context = {**_context(ballot), "refusal": refusal, "next_id": next_id}
    return render(request, "django_durable/approval.html", context)


without_atomic_requests(inbox)
without_atomic_requests(page)


def _context(ballot: Ballot) -> dict[str, Any]:
    """Return the template context of the approval's page."""
    approval = ballot.approval
    return {
        "approval": approval,
        "title": masked(approval.title),
        "details": _masked(wording.rows(approval.details, _("Details"))),
        "deadline": approval.expires_at if approval.status_at(ballot.now) == "open" else None,
        "tally": wording.tally(approval),
        "votes": [(each, _masked(display_names.answers(approval, each))) for each in approval.votes.all()],
        "own_vote": ballot.vote,
        "notice": wording.verdict(approval) or ballot.notice,
        "form": ballot.form,
        "comment_form": ballot.comment_form,
    }


def _masked(rows: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return the rows, with secrets masked in their texts."""
    return [(label, masked(text)) for label, text in rows]
