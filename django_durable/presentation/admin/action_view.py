"""How every action is carried out: with its permission, where it applies, once confirmed, once, and logged."""

import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from django.contrib import messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.forms import Form
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import redirect
from django.utils.encoding import escape_uri_path
from django.utils.translation import gettext as _

from django_durable import db
from django_durable.errors import DurableError, printable
from django_durable.names import digest
from django_durable.presentation.admin import submissions
from django_durable.presentation.admin.base import ReadOnlyAdmin, may
from django_durable.runs.run_model import Run
from django_durable.signals.models import SignalWaiter


class Done(NamedTuple):
    """What an action did. It is logged `on` that object, or else on its target."""

    text: str
    on: Any = None
    # Where to go next, if not back.
    url: str = ""
    # It has written its own line in the log.
    is_logged: bool = False


class Action(NamedTuple):
    """Something that an operator can do to a target, such as a run."""

    label: Any
    permission: str
    # Called with the request, the target and the form's fields. It refuses by raising ValidationError or DurableError.
    perform: Callable[..., Done]
    form: type[Form] = Form
    # Whether it always has a page of its own, or is a button that has one only when it `warns`.
    asks: bool = True
    # What its page says first.
    explanation: Any = ""
    # Why it cannot apply to the target now, or "".
    obstacle: Callable[[Any], str] = lambda target: ""
    # What must be confirmed first, or "". Called with the target and the form's fields.
    warns: Callable[..., str] = lambda target, **given: ""
    template: str = "action"
    # More for its page, from the target and the form. A "warning" that is shown from the first need not be asked again.
    page: Callable[[Any, Form], dict[str, Any]] = lambda target, form: {}


def new_key() -> str:
    return uuid.uuid4().hex


def key_of(request: HttpRequest) -> str:
    """What tells one form from the same form sent again. Empty if the sender gave none."""
    given = request.POST.get("key") or request.GET.get("key")
    return digest(request.path, given) if given else ""


def repeated(admin: ReadOnlyAdmin, request: HttpRequest, back: str) -> HttpResponse:
    admin.message_user(request, _("This form was already sent and acted on. Nothing was done again."), messages.INFO)
    return redirect(back)


def perform(
    admin: ReadOnlyAdmin, request: HttpRequest, action: Action, target: Any, given: dict[str, Any], key: str = ""
) -> Done | None:
    """Act and log in one transaction. None if the key was used; a refusal is a ValidationError, and uses no key."""
    try:
        with db.transaction():
            if key and not submissions.is_first(key):
                return None
            done = action.perform(request, target, **given)
            if not done.is_logged:
                admin.log_change(request, done.on or target, done.text)
    except DurableError as error:
        raise ValidationError(printable(str(error))) from error
    return done


def require(request: HttpRequest, action: Action) -> None:
    if not may(request, action.permission):
        raise PermissionDenied


def _has_agreed(request: HttpRequest, warning: str) -> bool:
    # To its words, so that agreeing to one warning is not agreeing to another.
    return not warning or request.POST.get("confirmed") == digest(warning)


def require_consent(request: HttpRequest, warning: str) -> None:
    """For an action that holds its target's lock, in case there is more to warn of by now."""
    if not _has_agreed(request, warning):
        raise ValidationError(_("The run has just changed. Look at it again."))


class ActionView(NamedTuple):
    """A request for an action's page, or its form coming back."""

    admin: ReadOnlyAdmin
    request: HttpRequest
    name: str
    action: Action
    target: Any
    back: str

    def respond(self, **initial: Any) -> HttpResponse:
        request, action = self.request, self.action
        require(request, action)
        is_posted = request.method == "POST"
        if not (is_posted or action.asks):
            return redirect(self.back)
        # Going back loads the page again, so only a key in its address is the same key then.
        if not is_posted and "key" not in request.GET and "text/html" in request.headers.get("Accept", ""):
            return HttpResponseRedirect(self._fresh_address())
        form = action.form(request.POST if is_posted else None, initial=initial)
        # In this order, or a first click that commits between the two would be taken for an obstacle.
        obstacle, key = action.obstacle(self.target), key_of(request)
        if key and submissions.was_made(key):
            return (
                repeated(self.admin, request, self.back) if is_posted else self._page(form, again=self._fresh_address())
            )
        if obstacle:
            return self._refuse(form, [obstacle])
        return self._submit(form, key) if form.is_valid() else self._page(form)

    def _submit(self, form: Form, key: str) -> HttpResponse:
        request = self.request
        warning = self.action.warns(self.target, **form.cleaned_data)
        if not _has_agreed(request, warning):
            return self._page(form, warning=warning)
        try:
            done = perform(self.admin, request, self.action, self.target, form.cleaned_data, key)
        except ValidationError as refusal:
            return self._refuse(form, [printable(each) for each in refusal.messages])
        if done is None:
            return repeated(self.admin, request, self.back)
        self.admin.message_user(request, done.text, messages.SUCCESS)
        return redirect(done.url or self.back)

    def _refuse(self, form: Form, reasons: list[str]) -> HttpResponse:
        text = " ".join([*reasons, _("Nothing was changed.")] if form.is_bound else reasons)
        if self.action.asks:
            return self._page(form, refusal=text)
        self.admin.message_user(self.request, text, messages.ERROR)
        return redirect(self.back)

    def _page(self, form: Form, **context: Any) -> HttpResponse:
        request, action = self.request, self.action
        key = request.POST.get("key") or request.GET.get("key") or new_key()
        context.update(title=action.label, submit=action.label, explanation=action.explanation, original=self.target)
        context = {**action.page(self.target, form), "may_rewind": may(request, "rewind_run"), **context}
        hidden = [("key", key), *([("confirmed", digest(context["warning"]))] if context.get("warning") else [])]
        return self.admin.render(
            request, action.template, form, name=self.name, hidden=hidden, back=self.back, **context
        )

    def _fresh_address(self) -> str:
        query = self.request.GET.copy()
        query["key"] = new_key()
        return f"{escape_uri_path(self.request.path)}?{query.urlencode()}"


def waiter_on(token: str) -> Run | None:
    """The run that an action on this token affects, whichever page it is taken from."""
    run_id = SignalWaiter.objects.holder_of(token)
    return Run(pk=run_id) if run_id else None
