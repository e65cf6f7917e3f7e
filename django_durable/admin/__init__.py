"""The admin's pages. `register(site)` adds them to a site of your own."""

from django.contrib import admin

from django_durable import models
from django_durable.admin.approvals import ApprovalAdmin
from django_durable.admin.broadcasts import BroadcastAdmin, SubscriberAdmin
from django_durable.admin.inline import RunInline
from django_durable.admin.overview.views import OverviewAdmin
from django_durable.admin.runs import RunAdmin
from django_durable.admin.schedules import ScheduleAdmin
from django_durable.admin.signals import BufferedSignalAdmin, SignalWaiterAdmin
from django_durable.admin.webhooks import WebhookAdmin
from django_durable.models.worker import Overview

__all__ = ["RunInline", "register"]


def register(site: admin.AdminSite) -> None:
    site.register(Overview, OverviewAdmin)
    site.register(models.Run, RunAdmin)
    site.register(models.Approval, ApprovalAdmin)
    site.register(models.Schedule, ScheduleAdmin)
    site.register(models.SignalWaiter, SignalWaiterAdmin)
    site.register(models.BufferedSignal, BufferedSignalAdmin)
    site.register(models.Broadcast, BroadcastAdmin)
    site.register(models.Subscriber, SubscriberAdmin)
    site.register(models.Webhook, WebhookAdmin)


register(admin.site)
