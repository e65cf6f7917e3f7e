"""The forms of the admin's repairs."""

from typing import Any

from django import forms
from django.utils.html import escape
from django.utils.translation import gettext_lazy as _

from django_durable.features.repairs.bulk import parse_target
from django_durable.presentation.admin.forms import text_field


class CancelForm(forms.Form):
    skip_undo = forms.BooleanField(
        label=_("Skip the undo steps"),
        required=False,
        help_text=_("Otherwise those that the workflow has registered with ctx.compensate() run first."),
    )


class RetryForm(forms.Form):
    # Submit buttons on the retry page set these fields.
    as_is = forms.BooleanField(required=False)
    accept_arguments = forms.BooleanField(required=False)


class RetryManyForm(forms.Form):
    """The options of a bulk retry. A field is shown only if the initial data names its risk."""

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
        # Django does not escape help text.
        self.fields["force"].help_text = escape(text % {"names": ", ".join(self.initial["steps"]) or _("none")})


class RewindForm(forms.Form):
    to = text_field(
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
        return parse_target(self.cleaned_data["to"])


class RewindManyForm(RewindForm):
    """The options of a bulk rewind. The target has no default."""

    label = text_field(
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
