"""The table of the audit trail."""

from contextvars import ContextVar
from typing import Any

from django.db import models
from django.db.models import Q
from django.db.models.functions import Coalesce
from django.utils.translation import gettext_lazy as _

from django_durable.db.fields import InstantField, MessageField
from django_durable.db.scoping import TenantManager, TenantMeta, TenantModel, TenantQuerySet

# The id of the run that a restart is deleting, and is about to insert again.
restarting: ContextVar[str | None] = ContextVar("django_durable.restarting", default=None)


def cascade_unless_restarting(collector: Any, field: Any, entries: Any, using: str) -> None:
    """Delete a run's entries with the run, except when a restart replaces it."""
    run_id = restarting.get()
    models.CASCADE(collector, field, entries if run_id is None else entries.exclude(run=run_id), using)


# Otherwise Django would load the entries first, to see whether there are any.
cascade_unless_restarting.lazy_sub_objs = True  # type: ignore[attr-defined]


class AuditEntry(TenantModel):
    """One thing that someone did. An entry about a run is deleted with that run."""

    class Via(models.TextChoices):
        ADMIN = "admin", _("the admin")
        HTTP = "http", _("HTTP")
        COMMAND = "command", _("the command")
        CODE = "code", _("code")

    run = models.ForeignKey(
        "Run",
        cascade_unless_restarting,
        verbose_name=_("run"),
        null=True,
        related_name="audit_entries",
        db_constraint=False,
        db_index=False,
    )
    # An entry with no run may be about another row, such as "schedule:nightly", and has a tenant of its own.
    about = models.CharField(max_length=300, null=True)
    tenant = models.CharField(_("tenant"), max_length=63, null=True)
    action = models.CharField(_("action"), max_length=32)
    username = MessageField(_("by"), blank=True)
    via = models.CharField(_("through"), max_length=16, choices=Via)
    reason = MessageField(_("reason"), blank=True)
    # What was done, in the words that the admin reported it with.
    detail = MessageField(_("detail"), blank=True)
    at = InstantField(_("time"))
    # For an entry from before a restart: the subjects that the run had then, as a JSON list of their keys.
    former_subjects = models.TextField(null=True)

    tenant_source = Coalesce("run__tenant", "tenant")

    unscoped = TenantQuerySet.as_manager()
    objects = TenantManager.from_queryset(TenantQuerySet)()

    class Meta(TenantMeta):
        db_table = "durable_audit"
        verbose_name = _("audit trail entry")
        verbose_name_plural = _("audit trail entries")
        ordering = ["id"]
        default_permissions = ("view",)
        indexes = [
            models.Index(name="durable_audit_run", fields=["run"], condition=Q(run__isnull=False)),
            models.Index(name="durable_audit_about", fields=["about"], condition=Q(about__isnull=False)),
        ]

    def __str__(self) -> str:
        return self.action
