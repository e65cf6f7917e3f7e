"""The forms of the admin's actions."""

from collections.abc import Callable, Mapping
from typing import Any

from django import forms
from django.utils.html import escape
from django.utils.translation import gettext_lazy as _

from django_durable import conf, limits
from django_durable.client.schemas import expected_on
from django_durable.describe.wording import pretty
from django_durable.errors import DurableError, printable
from django_durable.names import check_token, update_token
from django_durable.payloads import UNTYPED, parse_json
from django_durable.store.bulk import read_target


def _checked(check: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return check(*arguments)
    except DurableError as error:
        raise forms.ValidationError(printable(str(error))) from None


def check_fit(token: str, payload: Any) -> None:
    """Refuse a payload that would fail the run which waits on the token."""
    _checked(expected_on(token).decode, _checked(UNTYPED.encode, payload, "The payload"), "The payload")


def _text_field(label: Any, **options: Any) -> forms.CharField:
    widget = forms.TextInput({"class": "vTextField"})
    return forms.CharField(label=label, max_length=limits.NAME_LENGTH, widget=widget, **options)


class _TokenForm(forms.Form):
    token = _text_field(_("Token"), strip=False)

    def clean_token(self) -> str:
        # A pasted token often has a stray space. One that the page offered is taken as it is.
        token = self.cleaned_data["token"]
        return str(_checked(check_token, token if token == self.initial.get("token") else token.strip()))


class PayloadForm(forms.Form):
    payload = forms.CharField(
        label=_("Payload"),
        widget=forms.Textarea({"class": "vLargeTextField durable-json", "rows": 6, "spellcheck": "false"}),
        help_text=_('JSON, such as {"approved": true} or "some text". To send no payload, type null.'),
        error_messages={"required": _("Type the payload. If the run expects an empty one, type null.")},
    )

    def token_in(self, values: Mapping[str, Any]) -> str:
        """The token that the payload would go to, or ""."""
        raise NotImplementedError

    def clean_payload(self) -> Any:
        return _checked(parse_json, self.cleaned_data["payload"], "The payload")

    def clean(self) -> None:
        if not self.errors:
            try:
                check_fit(self.token_in(self.cleaned_data), self.cleaned_data["payload"])
            except forms.ValidationError as misfit:
                self.add_error("payload", misfit)

    def schema(self) -> dict[str, str] | None:
        """What the wait expects, for the page to show."""
        self.is_valid()
        token = self.token_in(self.cleaned_data if self.is_bound else self.initial)
        codec = expected_on(token) if token else UNTYPED
        if not codec.is_typed:
            return None
        name, schema = codec.outline()
        return {"name": name, "text": pretty(schema)}


class SignalForm(_TokenForm, PayloadForm):
    field_order = ["token", "payload"]

    def token_in(self, values: Mapping[str, Any]) -> str:
        return str(values.get("token", ""))


class UpdateForm(PayloadForm):
    field_order = ["name", "payload"]
    name = _text_field(_("Name"))

    def token_in(self, values: Mapping[str, Any]) -> str:
        return update_token(self.initial["run"], values["name"]) if values.get("name") else ""


class MintForm(_TokenForm):
    expires = _text_field(
        _("Expires after"), required=False, help_text=_('Such as "7 days". Leave it empty for no expiry.')
    )
    verifier = forms.ChoiceField(
        label=_("Verifier"),
        required=False,
        choices=lambda: [("", _("None: the URL is the only secret")), *((x, x) for x in conf.get().webhook_verifiers)],
    )
    raw = forms.BooleanField(
        label=_("Raw bodies"), required=False, help_text=_("The run gets each body as bytes, in a Callback.")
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


class RetryForm(forms.Form):
    # Buttons of its page.
    as_is = forms.BooleanField(required=False)
    accept_arguments = forms.BooleanField(required=False)


class RetryManyForm(forms.Form):
    """It asks only about the risks that its initial data names."""

    force = forms.BooleanField(label=_("Also retry runs that went on after the failure"), required=False)
    children = forms.BooleanField(
        label=_("Also retry children whose parents have been told"),
        required=False,
        help_text=_(
            "A parent may have acted on the failure, and will not hear of the retry. If it failed, retry it instead."
        ),
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "told" not in self.initial:
            del self.fields["children"]
        if "steps" not in self.initial:
            del self.fields["force"]
            return
        text = _(
            "These steps followed it, and may have been a refund: %(names)s. They are set aside without being undone, "
            "and may run a second time. A run in which other steps followed is left alone."
        )
        # Django takes a help text for markup.
        self.fields["force"].help_text = escape(text % {"names": ", ".join(self.initial["steps"]) or _("none")})


class RewindForm(forms.Form):
    to = _text_field(
        _("Go again from"),
        initial="1",
        help_text=_("A position in the timeline, or a checkpoint's name for its latest use. 1 is the start."),
    )
    redeliver = forms.BooleanField(
        label=_("Offer its signals again"),
        required=False,
        initial=True,
        help_text=_("Those that it consumed from there on. Clear this if a bad signal was the cause."),
    )

    def clean_to(self) -> int | str:
        return read_target(self.cleaned_data["to"])


class RewindManyForm(RewindForm):
    label = _text_field(
        _("Label"),
        required=False,
        help_text=_(
            "No run is rewound twice with the same choices, so it is safe to ask again. To mean it, give a new label."
        ),
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # One careless click must not take thousands of runs back to their start.
        self.fields["to"].initial = ""


class PositionForm(forms.Form):
    """Names the checkpoint that the page showed, in case the run has moved on since."""

    position = forms.IntegerField(min_value=1, max_value=2**31 - 1, widget=forms.HiddenInput)


class AnswerForm(PositionForm):
    # The index among the wait's tokens. A browser would rewrite a line break in the token itself.
    index = forms.IntegerField(min_value=0, widget=forms.HiddenInput)
