"""The forms of the admin's actions."""

import uuid
from collections.abc import Callable
from typing import Any

from django import forms
from django.utils.translation import gettext_lazy as _

from django_durable import conf, limits
from django_durable.errors import DurableError
from django_durable.names import check_token
from django_durable.payloads import parse_json


def _checked(check: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return check(*arguments)
    except DurableError as error:
        raise forms.ValidationError(str(error)) from None


def _text_field(label: Any, **options: Any) -> forms.CharField:
    widget = forms.TextInput({"class": "vTextField"})
    return forms.CharField(label=label, max_length=limits.NAME_LENGTH, widget=widget, **options)


class _TokenForm(forms.Form):
    token = _text_field(_("Token"), strip=False)

    def clean_token(self) -> str:
        # A pasted token often has a stray space. One that the page offered is taken as it is.
        token = self.cleaned_data["token"]
        return str(_checked(check_token, token if token == self.initial.get("token") else token.strip()))


class _PayloadForm(forms.Form):
    payload = forms.CharField(
        label=_("Payload"),
        required=False,
        widget=forms.Textarea({"class": "vLargeTextField durable-json", "rows": 6, "spellcheck": "false"}),
        help_text=_('JSON, such as {"approved": true} or "some text". Leave it empty to send null.'),
    )
    # So that a double click sends it once.
    key = forms.UUIDField(widget=forms.HiddenInput, initial=uuid.uuid4, required=False)

    def clean_payload(self) -> Any:
        return _checked(parse_json, self.cleaned_data["payload"] or "null", "The payload")


class SignalForm(_TokenForm, _PayloadForm):
    field_order = ["token", "payload"]


class UpdateForm(_PayloadForm):
    field_order = ["name", "payload"]
    name = _text_field(_("Name"))


class MintForm(_TokenForm):
    expires = _text_field(
        _("Expires after"), required=False, help_text=_('Such as "7 days". Leave it empty for no expiry.')
    )
    verifier = forms.ChoiceField(
        label=_("Verifier"),
        required=False,
        choices=lambda: [("", _("None: the URL is the only secret")), *((x, x) for x in conf.get().webhook_verifiers)],
    )

    def clean_expires(self) -> Any:
        given = self.cleaned_data["expires"]
        return _checked(conf.positive_duration, given) if given else None


class CancelForm(forms.Form):
    compensate = forms.BooleanField(
        label=_("Run the undo steps first"),
        required=False,
        help_text=_("Those that the workflow has registered with ctx.compensate()."),
    )


class PositionForm(forms.Form):
    """Names the checkpoint that the page showed, in case the run has moved on since."""

    position = forms.IntegerField(min_value=1, max_value=2**31 - 1, widget=forms.HiddenInput)


class AnswerForm(PositionForm):
    # The index among the wait's tokens. A browser would rewrite a line break in the token itself.
    index = forms.IntegerField(min_value=0, widget=forms.HiddenInput)


class CommentForm(forms.Form):
    # Keeps the field apart from those of an approval's own form.
    prefix = "decision"
    comment = forms.CharField(
        label=_("Comment"),
        required=False,
        max_length=limits.COMMENT_LENGTH,
        widget=forms.Textarea({"class": "vLargeTextField", "rows": 3}),
    )
