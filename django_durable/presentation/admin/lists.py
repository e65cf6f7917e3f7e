"""Base classes for the admin's lists of waiters, subscribers, buffered signals and broadcasts."""

from typing import Any

from django.contrib import admin
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from django_durable.presentation.admin import display
from django_durable.presentation.admin.base import ReadOnlyAdmin
from django_durable.presentation.formatting import pretty


class WaiterListAdmin(ReadOnlyAdmin):
    """The base of the lists of waiters and of subscribers, whose rows each have a token and a run."""

    list_display_links = None
    ordering = ("token",)
    actions = None

    @admin.display(description=_("run"))
    def run_(self, row: Any) -> str:
        return display.run_link(self.admin_site, row.run_id)

    @admin.display(description=_("since"))
    def since(self, row: Any) -> str:
        return display.format_time(row.created_at)


class MessageAdmin(ReadOnlyAdmin):
    """The base of the lists of buffered signals and of broadcasts.

    A subclass annotates each row with the start of its payload, as `text`.
    """

    ordering = ("-id",)

    @admin.display(description=_("payload"))
    def payload_start(self, message: Any) -> str:
        return Truncator(display.preview(message.text) or "null").chars(120)

    @admin.display(description=_("payload"))
    def payload_(self, message: Any) -> str:
        return pretty(message.payload)

    @admin.display(description=_("sent"))
    def sent(self, message: Any) -> str:
        return display.format_time(message.sent_at)
