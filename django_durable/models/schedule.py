from django.db import models

from django_durable.models.base import PinnedModel, PinnedQuerySet
from django_durable.models.fields import InstantField


class Schedule(PinnedModel):
    """How far a cron schedule has been served. A changed expression or time zone gets a row of its own."""

    workflow = models.CharField(max_length=255)
    cron = models.TextField()
    served_until = InstantField()

    objects = PinnedQuerySet.as_manager()

    class Meta(PinnedModel.Meta):
        db_table = "durable_schedules"
        default_permissions = ()
        constraints = [models.UniqueConstraint(name="durable_schedule_key", fields=["workflow", "cron"])]

    def __str__(self) -> str:
        return f"{self.workflow} {self.cron}"
