"""An action on many runs: a page with their true number, and then each run as if it were alone."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_durable import db
from django_durable.admin import acting
from django_durable.admin.actions import ACTIONS
from django_durable.admin.base import ReadOnlyAdmin
from django_durable.describe.wording import number
from django_durable.models import Run
from django_durable.store import submissions

_BATCH = 200
# Of the reasons for which runs were left alone, this many are given.
_REASONS = 5


def respond(admin: ReadOnlyAdmin, request: HttpRequest, runs: Any, name: str, verb: str) -> HttpResponse:
    """`verb` begins the page's title and its button, as in "Retry 3 runs"."""
    action, back = ACTIONS[name], request.get_full_path()
    acting.require(request, action)
    form = action.form(request.POST if "confirmed" in request.POST else None)
    counted_at = request.POST.get("counted_at", "")
    moment = int(counted_at) if counted_at.isdecimal() and len(counted_at) < 19 else db.now()
    # A run that started after the count is not among those that were agreed to.
    runs = runs.filter(created_at__lte=moment)
    if form.is_valid():
        if (key := acting.key_of(request)) and not submissions.is_first(key):
            return acting.repeated(admin, request, back)
        _report(admin, request, Counter(_attempt(admin, request, action, each, form) for each in _fresh(runs)))
        return redirect(back)
    count = runs.count()
    words = {"verb": verb, "count": number(count)}
    kept = ("action", "select_across", ACTION_CHECKBOX_NAME)
    hidden = [(field, value) for field in kept for value in request.POST.getlist(field)]
    return admin.render(
        request,
        "action",
        form,
        name=name,
        title=ngettext("%(verb)s %(count)s run", "%(verb)s %(count)s runs", count) % words,
        explanation=action.explanation,
        note=_("Any run to which this does not apply, or that needs a confirmation of its own, is left as it is."),
        hidden=[*hidden, ("confirmed", "yes"), ("counted_at", str(moment)), ("key", acting.new_key())],
        submit=_("%(verb)s runs") % words,
        back=back,
    )


def _fresh(runs: Any) -> Iterator[Run]:
    """Oldest first: a parent that outlived its children would act on their ends."""
    ids = list(runs.order_by("created_at", "pk").values_list("pk", flat=True))
    for start in range(0, len(ids), _BATCH):
        yield from Run.objects.filter(pk__in=ids[start : start + _BATCH]).without_values().order_by("created_at", "pk")


def _attempt(admin: ReadOnlyAdmin, request: HttpRequest, action: acting.Action, run: Run, form: Any) -> str:
    """Why the run was left alone, or ""."""
    if obstacle := action.obstacle(run):
        return obstacle
    if action.warns(run, **form.cleaned_data):
        return _("This has to be confirmed on the run's own page.")
    try:
        acting.perform(admin, request, action, run, form.cleaned_data)
    except ValidationError as refusal:
        return " ".join(refusal.messages)
    return ""


def _report(admin: ReadOnlyAdmin, request: HttpRequest, outcomes: Counter[str]) -> None:
    changed = outcomes.pop("", 0)
    text = ngettext("%(count)s run was changed.", "%(count)s runs were changed.", changed) % {"count": number(changed)}
    admin.message_user(request, text, messages.SUCCESS if changed else messages.WARNING)
    told = outcomes.most_common(_REASONS)
    rest = outcomes.total() - sum(count for _reason, count in told)
    for reason, count in [*told, (_("There were other reasons."), rest)] if rest else told:
        text = ngettext("%(count)s run was left alone. %(why)s", "%(count)s runs were left alone. %(why)s", count)
        admin.message_user(request, text % {"count": number(count), "why": reason}, messages.WARNING)
