"""The admin's form for minting a webhook."""

from typing import Any

from django import forms
from django.utils.translation import gettext_lazy as _

from django_durable import conf
from django_durable.presentation.admin.forms import TokenForm, checked, text_field


class MintForm(TokenForm):
    expires = text_field(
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
        return checked(conf.positive_duration, given) if given else None
