"""The lists of waiters and of buffered signals."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from django_durable.admin import display
from django_durable.admin.base import ReadOnlyAdmin, may
from django_durable.models import BufferedSignal, SignalWaiter
from django_durable.store import pruning


class SignalWaiterAdmin(ReadOnlyAdmin):
    list_display = fields = readonly_fields = ("token", "run_", "since", "until")
    list_display_links = None
    search_fields = ("token", "run__id")
    search_help_text = _("A token, or a run's id.")
    ordering = ("token",)
    actions = None

    @admin.display(description=_("run"))
    def run_(self, waiter: SignalWaiter) -> str:
        return display.run_link(self.admin_site, waiter.run_id)

    @admin.display(description=_("since"))
    def since(self, waiter: SignalWaiter) -> str:
        return display.moment(waiter.created_at)

    @admin.display(description=_("deadline"))
    def until(self, waiter: SignalWaiter) -> str | None:
        return display.moment(waiter.deadline) if waiter.deadline else None


class BufferedSignalAdmin(ReadOnlyAdmin):
    list_display = ("token", "run_", "payload_start", "sent", "expires")
    fields = readonly_fields = ("token", "run_", "payload_", "idempotency_key", "sent", "expires")
    search_fields = ("token", "run__id", "restarts")
    search_help_text = SignalWaiterAdmin.search_help_text
    ordering = ("-id",)

    def get_queryset(self, request: HttpRequest) -> QuerySet[BufferedSignal]:
        return BufferedSignal.objects.defer("payload", "restart_with").annotate(text=display.start_of("payload"))

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """Not a signal that a run is about to take, or a report, decision or callback: its run would wait for ever."""
        unclaimed = obj is None or BufferedSignal.objects.filter(pk=obj.pk).discardable().exists()
        return may(request, "delete_bufferedsignal") and unclaimed

    def delete_model(self, request: HttpRequest, obj: BufferedSignal) -> None:
        self.delete_queryset(request, BufferedSignal.objects.filter(pk=obj.pk))

    def delete_queryset(self, request: HttpRequest, queryset: Any) -> None:
        pruning.discard_signals(queryset)

    @admin.display(description=_("for run"))
    def run_(self, signal: BufferedSignal) -> str | None:
        return display.run_link(self.admin_site, signal.run_id or signal.restarts) or None

    @admin.display(description=_("payload"))
    def payload_start(self, signal: Any) -> str:
        return Truncator(display.preview(signal.text) or "null").chars(120)

    @admin.display(description=_("payload"))
    def payload_(self, signal: BufferedSignal) -> str:
        return display.pretty(signal.payload)

    @admin.display(description=_("sent"))
    def sent(self, signal: BufferedSignal) -> str:
        return display.moment(signal.sent_at)

    @admin.display(description=_("expires"))
    def expires(self, signal: BufferedSignal) -> str | None:
        return display.moment(signal.expires_at) if signal.expires_at else None
