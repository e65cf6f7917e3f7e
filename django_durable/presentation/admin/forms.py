"""The forms of the admin's actions."""

from collections.abc import Callable, Mapping
from typing import Any

from django import forms
from django.utils.translation import gettext_lazy as _

from django_durable import bounds
from django_durable.engine.schemas import expected_on
from django_durable.errors import DurableError, printable
from django_durable.names import check_token
from django_durable.payloads import UNTYPED, parse_json
from django_durable.presentation.formatting import pretty


def checked(check: Callable[..., Any], *arguments: Any) -> Any:
    """Return `check(*arguments)`, and raise any DurableError as a ValidationError."""
    try:
        return check(*arguments)
    except DurableError as error:
        raise forms.ValidationError(printable(str(error))) from None


def check_fit(token: str, payload: Any) -> None:
    """Raise ValidationError if the payload would fail the run that waits on the token."""
    codec = expected_on(token)
    encoded = checked(UNTYPED.encode, payload, "The payload")
    checked(codec.decode, encoded, "The payload")


def text_field(label: Any, **options: Any) -> forms.CharField:
    """Return a one-line field for a name or a token, styled like the admin's own."""
    widget = forms.TextInput({"class": "vTextField"})
    return forms.CharField(label=label, max_length=bounds.NAME_LENGTH, widget=widget, **options)


class TokenForm(forms.Form):
    """Asks for a signal's token."""

    token = text_field(_("Token"), strip=False)

    def clean_token(self) -> str:
        # Strip a pasted token, which often has a stray space. A token that the page filled in is left as it is.
        token = self.cleaned_data["token"]
        return str(checked(check_token, token if token == self.initial.get("token") else token.strip()))


class PayloadForm(forms.Form):
    """Asks for a JSON payload, and checks it against the schema of the wait that would receive it."""

    payload = forms.CharField(
        label=_("Payload"),
        widget=forms.Textarea({"class": "vLargeTextField durable-json", "rows": 6, "spellcheck": "false"}),
        help_text=_('JSON, such as {"approved": true} or "some text". To send no payload, type null.'),
        error_messages={"required": _("Type the payload. If the run expects an empty one, type null.")},
    )

    def token_in(self, values: Mapping[str, Any]) -> str:
        """Return the token that the payload would be sent on, given the form's values, or ""."""
        raise NotImplementedError

    def clean_payload(self) -> Any:
        return checked(parse_json, self.cleaned_data["payload"], "The payload")

    def clean(self) -> None:
        if not self.errors:
            try:
                check_fit(self.token_in(self.cleaned_data), self.cleaned_data["payload"])
            except forms.ValidationError as error:
                self.add_error("payload", error)

    def schema(self) -> dict[str, str] | None:
        """Return the name and text of the schema that the wait expects, or None if it has no schema."""
        self.is_valid()
        token = self.token_in(self.cleaned_data if self.is_bound else self.initial)
        codec = expected_on(token) if token else UNTYPED
        if not codec.is_typed:
            return None
        name, schema = codec.outline()
        return {"name": name, "text": pretty(schema)}


class SignalForm(TokenForm, PayloadForm):
    """Asks for a token and the payload to send on it."""

    field_order = ["token", "payload"]

    def token_in(self, values: Mapping[str, Any]) -> str:
        return str(values.get("token", ""))


class PositionForm(forms.Form):
    """Names the checkpoint that the page showed, in case the run has moved on since."""

    position = forms.IntegerField(min_value=1, max_value=2**31 - 1, widget=forms.HiddenInput)


class AnswerForm(PositionForm):
    """Names a wait and one of its tokens."""

    # The token's index. The token itself is not posted, since a browser would rewrite a line break in it.
    index = forms.IntegerField(min_value=0, widget=forms.HiddenInput)
