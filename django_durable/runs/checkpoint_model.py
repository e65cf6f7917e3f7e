"""The `Checkpoint` model: the record of one durable call."""

from typing import Self
from urllib.parse import unquote

from django.db import models
from django.db.models import Q
from django.db.models.functions import Lower
from django.utils.translation import gettext_lazy as _

from django_durable import conf
from django_durable.db.fields import (
    EncryptedJSONField,
    InstantField,
    ValueField,
    matching_text,
    raw_text,
)
from django_durable.db.scoping import TenantManager, TenantMeta, TenantModel, TenantQuerySet
from django_durable.runs import checkpoint_kinds

OPEN = ("sleeping", "waiting", "retrying")
SETTLED = ("completed", "failed", "timed_out")
# The name of the sleeps behind asyncio.sleep() and asyncio.timeout().
LOOP_TIMER = "asyncio timer"
_REPLACED = Q(status="waiting", replaced_by__gt="")
# Matches steps that were sent to a cluster. Such a step has its dispatch id in `token` while it waits, whereas a wait
# gets its `token` only when it ends.
_DISPATCHED = Q(status="waiting", token__isnull=False)
_SENT_ONCE = '"sent":1,'


def branches_of(path: str | None) -> list[tuple[str, str]]:
    """Return the path and the label of each branch that a call is in, outermost first.

    A branch's label is its key. A task has no key, and is labelled with its number.
    """
    parts = (path or "").split(".")[:-1]
    labels = [unquote(part.partition(":")[2]) or f"task {part}" for part in parts]
    return [(".".join(parts[: depth + 1]), label) for depth, label in enumerate(labels)]


def branch_in_words(path: str | None) -> str:
    """Return the labels of a call's branches for a message, as in `"paid" / "task 3"`."""
    return " / ".join(f'"{label}"' for _, label in branches_of(path))


class CheckpointQuerySet(TenantQuerySet["Checkpoint"]):
    def open(self) -> Self:
        return self.filter(status__in=OPEN)

    def replaced(self) -> Self:
        """Return the waits that lost a token to another run."""
        return self.filter(_REPLACED)

    def stuck_on_cluster(self, before: int) -> Self:
        """Return the steps, begun by `before`, that were sent to their cluster again and have still not been taken."""
        sent = self.filter(_DISPATCHED, kind__in=["step", "undo"], created_at__lte=before)
        # Lower() hides the status index from SQLite, which would otherwise start from every suspended run.
        sent = sent.alias(state=Lower("run__status")).filter(state="suspended")
        if conf.get().encryption_keys:
            sent = sent.exclude(matching_text(sent, "detail", lambda text: _SENT_ONCE in text))
        return sent.alias(text=raw_text("detail")).exclude(text__contains=_SENT_ONCE)

    def closed_by_run_end(self) -> Self:
        """Return the calls that were closed because their run ended, so the workflow never saw their outcome."""
        return self.filter(Q(seen=None) | Q(seen=0), status="cancelled")

    def without_values(self) -> Self:
        return self.defer("result", "error")


class Record(TenantModel):
    """The fields that describe one durable call."""

    class Status(models.TextChoices):
        SLEEPING = "sleeping", _("Sleeping")
        WAITING = "waiting", _("Waiting")
        RETRYING = "retrying", _("Retrying")
        COMPLETED = "completed", _("Completed")
        FAILED = "failed", _("Failed")
        TIMED_OUT = "timed_out", _("Timed out")
        CANCELLED = "cancelled", _("Cancelled")

    # The call's number in the run's history, from 1.
    position = models.IntegerField(_("position"))
    # The call's branch and its number within that branch, as in "3:paid.2". NULL if the same as the position.
    path = models.TextField(null=True)
    # NULL outside branches. Otherwise the order in which the workflow saw outcomes, or 0 until it has seen this one.
    seen = models.BigIntegerField(null=True)
    # NULL outside branches. Otherwise the `seen` of the last outcome that the workflow had seen when it made the call.
    began_after = models.BigIntegerField(null=True)
    # For a step, a child or a map: digests of its arguments and of the workflow's code. See `engine/checks/stamps.py`.
    stamp = models.TextField(null=True)
    kind = models.CharField(_("kind"), max_length=16, choices=checkpoint_kinds.choices)
    name = models.TextField(_("name"))
    status = models.CharField(_("status"), max_length=16, choices=Status)
    result = ValueField(_("result"), null=True)
    # The last failed attempt's "message", "traceback" and "types". For earlier ones, see `attempt_log.py`.
    error = EncryptedJSONField(_("error"), null=True)
    # The token that ended a wait, or the dispatch id of a step that was sent to a cluster.
    token = models.CharField(max_length=255, null=True)
    # A wait's "tokens", "reopened" and "refused"; a fan-out's progress; a dispatched step's "cluster".
    # For a step that changed the workflow's objects, "changed" says which. For one that waited or was retried, "ran"
    # is how long its last attempt took.
    detail = EncryptedJSONField(null=True)
    attempts = models.IntegerField(_("attempts"), default=0)
    # A sleep's end, a wait's deadline, or a step's next attempt.
    wake_at = InstantField(_("wakes"), null=True)
    replaced_by = models.CharField(_("replaced by"), max_length=255, blank=True)
    created_at = InstantField(_("started"))
    ended_at = InstantField(_("ended"), null=True)

    class Meta(TenantModel.Meta):
        abstract = True

    def __str__(self) -> str:
        return f"{self.position}. {self.kind} {self.name}"

    @property
    def call_path(self) -> str:
        """The call's path, which is its position if no path is stored."""
        return self.path or str(self.position)

    @property
    def branch(self) -> list[str]:
        """The keys of the branches that the call was made in, outermost first. A task is "task 3"."""
        return [label for _, label in branches_of(self.path)]


class Checkpoint(Record):
    """The record of one durable call, at its position in a run's history."""

    run = models.ForeignKey("Run", models.CASCADE, related_name="checkpoints", db_index=False)

    unscoped = CheckpointQuerySet.as_manager()
    objects = TenantManager.from_queryset(CheckpointQuerySet)()

    class Meta(TenantMeta):
        db_table = "durable_checkpoints"
        verbose_name = _("checkpoint")
        verbose_name_plural = _("checkpoints")
        ordering = ["run_id", "position"]
        default_permissions = ()
        indexes = [
            models.Index(name="durable_checkpoint_replaced", fields=["run"], condition=_REPLACED),
            models.Index(name="durable_checkpoint_dispatched", fields=["run"], condition=_DISPATCHED),
            models.Index(name="durable_checkpoint_maps", fields=["run", "position"], condition=models.Q(kind="map")),
        ]
        constraints = [
            models.UniqueConstraint(name="durable_checkpoint_position", fields=["run", "position"]),
            models.CheckConstraint(
                name="durable_checkpoint_state",
                condition=(
                    Q(status="waiting", ended_at__isnull=True)
                    | Q(status__in=["sleeping", "retrying"], wake_at__isnull=False, ended_at__isnull=True)
                    | Q(status__in=[*SETTLED, "cancelled"], ended_at__isnull=False)
                ),
            ),
        ]

    def follows(self, other: "Checkpoint") -> bool:
        """Return whether this call was made after the workflow had seen the outcome of `other`."""
        if self.began_after is None or other.seen is None:
            return self.position > other.position
        return 0 < other.seen <= self.began_after
