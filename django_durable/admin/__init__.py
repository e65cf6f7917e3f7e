"""The admin's pages. `register(site)` adds them to a site of your own."""

from django.contrib import admin

from django_durable import hooks
from django_durable.admin.inline import RunInline
from django_durable.admin.runs import RunAdmin
from django_durable.admin.signals import BufferedSignalAdmin, SignalWaiterAdmin
from django_durable.presentation.hooks import PageHooks
from django_durable.runs.run_model import Run
from django_durable.signals.models import BufferedSignal, SignalWaiter

__all__ = ["RunInline", "register"]


def register(site: admin.AdminSite) -> None:
    """Add the pages of runs, of signals and of every feature to an admin site."""
    site.register(Run, RunAdmin)
    site.register(SignalWaiter, SignalWaiterAdmin)
    site.register(BufferedSignal, BufferedSignalAdmin)
    for each in hooks.of(PageHooks):
        each.register(site)


register(admin.site)
