"""The admin's form for an update."""

from collections.abc import Mapping
from typing import Any

from django.utils.translation import gettext_lazy as _

from django_durable.features.updates.tokens import update_token
from django_durable.presentation.admin.forms import PayloadForm, text_field


class UpdateForm(PayloadForm):
    field_order = ["name", "payload"]
    name = text_field(_("Name"))

    def token_in(self, values: Mapping[str, Any]) -> str:
        return update_token(self.initial["run"], values["name"]) if values.get("name") else ""
