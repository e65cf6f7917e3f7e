"""The hooks through which the kernel calls monitoring."""

from django.contrib.admin import AdminSite

from django_durable.features.monitoring import hourly_counts
from django_durable.features.monitoring.models import Overview
from django_durable.presentation.hooks import PageHooks
from django_durable.worker.presence import HeartbeatJob


class CountEndings(HeartbeatJob):
    """Keeps the hourly counts of ended runs up to date."""

    def run(self, now: int) -> bool:
        return hourly_counts.advance(now)


class MonitoringPages(PageHooks):
    """Adds the Overview to the admin."""

    def register(self, site: AdminSite) -> None:
        from django_durable.features.monitoring.admin.views import OverviewAdmin

        site.register(Overview, OverviewAdmin)


HOOKS = (CountEndings(), MonitoringPages())
