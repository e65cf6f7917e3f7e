"""The filter beside the inbox."""

from collections.abc import Iterator
from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _


class InboxFilter(admin.SimpleListFilter):
    """Shows only the approvals that wait for the user. Unlike other filters, it applies until "All" is chosen."""

    title = _("status")
    parameter_name = "show"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("all", _("All"))]

    def choices(self, changelist: Any) -> Iterator[Any]:
        inbox, *others = super().choices(changelist)
        yield from [{**inbox, "display": _("Waiting for me")}, *others]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset if self.value() else queryset.open_for(request.user)
