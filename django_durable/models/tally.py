from django.db import models

from django_durable.models.base import PinnedModel, PinnedQuerySet


class Tally(PinnedModel):
    """How many runs ended in one hour. Workers count them afterwards, so that no ending waits for this row."""

    # Since the epoch.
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
