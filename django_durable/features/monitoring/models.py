"""The table of hourly counts, and the Overview's entry in the admin."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_durable.db.base_models import PinnedModel, PinnedQuerySet
from django_durable.worker.models import Worker


class Overview(Worker):
    """Gives the Overview its place in the admin's index, which lists only models."""

    class Meta:
        proxy = True
        default_permissions = ()
        verbose_name = verbose_name_plural = _("overview")


class HourlyCount(PinnedModel):
    """How many runs ended in one hour. Workers count them afterwards, so that no ending waits for this row."""

    # In hours since the epoch.
    hour = models.BigIntegerField(primary_key=True)
    # The instant up to which endings have been counted.
    counted_until = models.BigIntegerField(default=0)
    completed = models.BigIntegerField(default=0)
    failed = models.BigIntegerField(default=0)
    cancelled = models.BigIntegerField(default=0)

    objects = PinnedQuerySet.as_manager()

    class Meta(PinnedModel.Meta):
        db_table = "durable_tallies"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.hour)
