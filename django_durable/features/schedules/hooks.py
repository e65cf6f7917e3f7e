"""The hooks through which the kernel calls schedules."""

from collections.abc import Sequence
from typing import Any

from django.contrib.admin import AdminSite
from django.db.models import Model, QuerySet

from django_durable.features.schedules import store
from django_durable.features.schedules.job import ScheduleJob
from django_durable.features.schedules.models import Schedule
from django_durable.presentation.hooks import PageHooks
from django_durable.runs.hooks import RunHooks


class ScheduleHooks(RunHooks):
    """Deletes the schedules of a subject that is being forgotten."""

    def on_forget_subject(self, subject: Model) -> None:
        store.forget(subject)


class SchedulePages(PageHooks):
    """Adds schedules to the admin."""

    def register(self, site: AdminSite) -> None:
        from django_durable.features.schedules.admin import ScheduleAdmin

        site.register(Schedule, ScheduleAdmin)

    def logged_rows_of_subject(self, subject: Model) -> Sequence[QuerySet[Any]]:
        return [Schedule.objects.for_subject(subject)]


HOOKS = (ScheduleHooks(), ScheduleJob(), SchedulePages())
