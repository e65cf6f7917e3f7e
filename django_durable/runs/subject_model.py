"""The table that says what else is about a subject, besides the runs and schedules that name it in their own rows."""

from collections.abc import Sequence
from typing import Any

from django.db import models
from django.db.models import Q

from django_durable.db.base_models import PinnedModel, PinnedQuerySet
from django_durable.runs.subjects import SubjectKey


class SubjectLink(PinnedModel):
    """Links a subject to a run, to a webhook, or to a signal or a broadcast that was sent."""

    subject_type = models.CharField(max_length=255)
    subject_id = models.CharField(max_length=255)
    subject_db = models.CharField(max_length=255, null=True)

    run = models.ForeignKey(
        "Run", models.CASCADE, null=True, related_name="subject_links", db_constraint=False, db_index=False
    )
    # The subject is not the run's own. It was an ancestor's, when the run was cut off from that ancestor.
    is_inherited = models.BooleanField(default=False)
    # A link that has no run has these instead. The token's stored form tells the tenant.
    token = models.CharField(max_length=255, null=True)
    topic = models.CharField(max_length=255, null=True)
    webhook_id = models.BigIntegerField(null=True)
    # The signal's id in the buffer, which is also the `place` of a broadcast and of its copies.
    signal_id = models.BigIntegerField(null=True)
    idempotency_key = models.CharField(max_length=255, null=True)
    # For a message from before TENANCY, whose token names no tenant: a tenant that may erase it.
    adopted_by = models.CharField(max_length=63, null=True)

    objects = PinnedQuerySet.as_manager()

    class Meta(PinnedModel.Meta):
        db_table = "durable_subject_links"
        default_permissions = ()
        indexes = [
            models.Index(name="durable_link_subject", fields=["subject_id", "subject_type"]),
            models.Index(name="durable_link_run", fields=["run"], condition=Q(run__isnull=False)),
            models.Index(name="durable_link_webhook", fields=["webhook_id"], condition=Q(webhook_id__isnull=False)),
            models.Index(name="durable_link_token", fields=["token"], condition=Q(token__isnull=False)),
        ]

    def __str__(self) -> str:
        return f"{self.subject_type} {self.subject_id}"


def link(keys: Sequence[SubjectKey], **target: Any) -> None:
    """Link each subject to what the columns in `target` name."""
    SubjectLink.objects.bulk_create(SubjectLink(**key._asdict(), **target) for key in keys)


def linked_subjects(**target: Any) -> list[SubjectKey]:
    """Return the subjects that are linked to what the columns in `target` name, in the order that they were given."""
    return list(
        map(SubjectKey._make, SubjectLink.objects.filter(**target).order_by("pk").values_list(*SubjectKey._fields))
    )
