"""The table of events."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_durable.db.base_models import PinnedModel, PinnedQuerySet
from django_durable.db.fields import InstantField, JSONTextField


class Event(PinnedModel):
    """The latest value that a run has published under a key."""

    run = models.ForeignKey("Run", models.CASCADE, related_name="events", db_index=False)
    key = models.CharField(_("key"), max_length=255)
    value = JSONTextField(_("value"), null=True)
    set_at = InstantField(_("set"))

    objects = PinnedQuerySet.as_manager()

    class Meta(PinnedModel.Meta):
        db_table = "durable_events"
        verbose_name = _("event")
        verbose_name_plural = _("events")
        ordering = ["key"]
        default_permissions = ()
        constraints = [models.UniqueConstraint(name="durable_event_key", fields=["run", "key"])]

    def __str__(self) -> str:
        return self.key
