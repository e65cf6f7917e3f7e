"""The table of the audit trail."""

from django.db import models
from django.db.models import Q
from django.db.models.functions import Coalesce
from django.utils.translation import gettext_lazy as _

from django_durable.db.fields import InstantField, MessageField
from django_durable.db.scoping import TenantManager, TenantMeta, TenantModel, TenantQuerySet


class AuditEntry(TenantModel):
    """One thing that someone did. An entry about a run is deleted with that run."""

    class Via(models.TextChoices):
        ADMIN = "admin", _("the admin")
        HTTP = "http", _("HTTP")
        COMMAND = "command", _("the command")
        CODE = "code", _("code")

    run = models.ForeignKey(
        "Run",
        models.CASCADE,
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
