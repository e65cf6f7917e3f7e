"""The `Run` model: one execution of a workflow."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from django.db import models
from django.db.models import Q
from django.db.models.functions import Coalesce
from django.db.models.lookups import GreaterThanOrEqual
from django.utils.translation import gettext_lazy as _

from django_durable import db, instants, tenancy
from django_durable.db import clock
from django_durable.db.fields import (
    EncryptedTextField,
    InstantField,
    JSONTextField,
    MessageField,
    ValueField,
    stored_text,
)
from django_durable.db.scoping import TenantManager, TenantMeta, TenantModel, TenantQuerySet
from django_durable.durations import Duration, timeout_span
from django_durable.errors import ConfigError, RunNotFoundError, RunTimeoutError
from django_durable.names import check_name
from django_durable.runs import labels, lane_sql, live_address, pausing, subjects
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.subject_model import SubjectLink, linked_subjects
from django_durable.runs.subjects import SubjectKey

if TYPE_CHECKING:
    from django.db.models.fields.related_descriptors import RelatedManager

ENDED = ("completed", "failed", "cancelled")
# A run that has been due for this long is assumed to have no worker.
OVERDUE = timedelta(minutes=1)
# The rules that new runs begin under. A run keeps its own, and a worker claims none of a later format.
# 1: idempotency keys follow positions.
# 2: they follow names; a payload that did not fit its schema is recorded as such; a history's bytes are limited.
# 3: workflow code is guarded; calls are checked against their arguments; values keep their types; a cancel runs the
#    undo steps; a replaced wait does not time out; an atomic step covers every database.
FORMAT = 3
# The same expression as `lane_sql.DUE`.
LANE_DUE = Coalesce("due_at", -1, output_field=models.BigIntegerField())
IN_A_LANE = Q(GreaterThanOrEqual(LANE_DUE, 0))
_UNACKNOWLEDGED_FAILURE = Q(status__in=["blocked", "failed"], acknowledged__isnull=True)


class RunQuerySet(TenantQuerySet["Run"]):
    def for_subject(self, subject: models.Model) -> Self:
        """Return the runs that were given this subject."""
        return self._linked_to(subject, is_inherited=False)

    def to_forget_with(self, subject: models.Model) -> Self:
        """Return the subject's runs, and those of their descendants that have been cut off from them."""
        return self._linked_to(subject)

    def _linked_to(self, subject: models.Model, **which: bool) -> Self:
        about = subjects.about(subject)
        links = SubjectLink.objects.filter(about, run__isnull=False, **which).values("run")
        # In a union, each query can use its own index.
        return self.filter(pk__in=Run.unscoped.filter(about).values("pk").union(links, all=True))

    def labelled(self, given: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        """Return the runs that have all of these labels."""
        found = self.all()
        for key, value in {**(given or {}), **more}.items():
            text = labels.search_text(labels.check_value(labels.check_key(key), value))
            found = found.filter(label_rows__key=key, label_rows__value=text)
        return found

    def unfinished(self) -> Self:
        return self.filter(ended_at=None)

    def due(self, now: int) -> Self:
        return self.filter(due_at__lte=now)

    def not_paused(self) -> Self:
        return self.exclude(pausing.paused_runs())

    def blocked_or_failed(self) -> Self:
        """Return the blocked and failed runs that have not been acknowledged."""
        return self.filter(_UNACKNOWLEDGED_FAILURE)

    def newest_first(self) -> Self:
        return self.order_by("-created_at", "-id")

    def ended_before(self, moment: int) -> Self:
        return self.filter(status__in=ENDED, created_at__lte=moment, ended_at__lte=moment)

    def without_values(self) -> Self:
        """Defer the columns that can be megabytes long."""
        return self.defer("input", "result")

    def locked(self, *, skip: bool = False) -> Self:
        """Lock the rows in the order of their ids. With `skip`, leave out the rows that are already locked."""
        return self.without_values().select_for_update(no_key=True, skip_locked=skip).order_by("pk")

    def lock_unfinished(self) -> list[str]:
        """Lock the runs that have not ended, and return their ids."""
        return list(self.unfinished().locked().values_list("pk", flat=True))

    def encoded_input(self, run_id: str) -> str:
        """Return a run's input as the stored text, without decoding it."""
        text = stored_text("input")
        return self.filter(pk=run_id).values_list(text, flat=True).first() or "null"

    def named(self, run_id: str) -> "Run":
        """Return the run with this id, or raise RunNotFoundError."""
        try:
            return self.get(pk=check_name(run_id, "run id"))
        except self.model.DoesNotExist:
            raise RunNotFoundError(run_id) from None


class Run(TenantModel):
    """One execution of a workflow."""

    class Status(models.TextChoices):
        PENDING = "pending", _("Pending")
        RUNNING = "running", _("Running")
        SUSPENDED = "suspended", _("Suspended")
        BLOCKED = "blocked", _("Blocked")
        COMPLETED = "completed", _("Completed")
        FAILED = "failed", _("Failed")
        CANCELLED = "cancelled", _("Cancelled")

    # The values of `acknowledged`.
    DISMISSED = "dismissed"
    PASSED_ON = "passed on"

    id = models.CharField(_("id"), primary_key=True, max_length=255)
    tenant = models.CharField(_("tenant"), max_length=63, null=True)
    workflow = models.CharField(_("workflow"), max_length=255)
    version = models.IntegerField(_("version"), default=1)
    queue = models.CharField(_("queue"), max_length=255, default="default")
    priority = models.SmallIntegerField(_("priority"), db_default=0)
    status = models.CharField(_("status"), max_length=16, choices=Status, default=Status.PENDING)
    input = ValueField(_("input"), null=True)
    result = ValueField(_("result"), null=True)
    error = MessageField(_("error"), blank=True)
    # See `subjects.SubjectKey`.
    subject_type = models.CharField(max_length=255, null=True)
    subject_id = models.CharField(max_length=255, null=True)
    subject_db = models.CharField(max_length=255, null=True)
    parent = models.ForeignKey(
        "self",
        models.SET_NULL,
        verbose_name=_("parent"),
        null=True,
        related_name="children",
        db_constraint=False,
        db_index=False,
    )
    created_at = InstantField(_("started"))
    ended_at = InstantField(_("ended"), null=True)
    # When a worker should next look: now, a wake time, a deadline, or the lease's expiry. NULL if never.
    due_at = InstantField(_("due"), null=True)
    # When the run's latest pass began.
    claimed_at = InstantField(null=True)
    # The value of `due_at` just before that pass claimed the run.
    was_due_at = InstantField(null=True)
    # When the run fails, unless it has ended. NULL if it has no deadline.
    deadline_at = InstantField(_("deadline"), null=True)

    # The remaining fields are internal to the engine.
    format = models.SmallIntegerField(db_default=1)
    # The site had a TENANCY when the run was started, so `durable adopt` is not waited for if it has no tenant.
    began_with_tenancy = models.BooleanField(null=True)
    # `labels.py` writes and reads this. Labels are never encrypted, since they are searched for.
    labels_json = models.TextField(null=True)
    # The queue was given explicitly at the start, so continue_as_new keeps it.
    keeps_queue = models.BooleanField(db_default=False)
    lease = models.CharField(max_length=32, null=True)
    # Drawn at each start and continue_as_new; idempotency keys, child ids and engine tokens derive from it.
    generation = models.CharField(max_length=32)
    # The run's first generation, set once that has been replaced. With `created_at`, it identifies the run in a live
    # address.
    first_generation = models.CharField(max_length=32, null=True)
    # The token on which the parent is signalled when this run ends.
    parent_token = models.CharField(max_length=255, null=True)
    patches = JSONTextField(null=True)
    # In branches: the `seen` of the last outcome that the workflow had dealt with when it was last suspended.
    suspended_after = models.BigIntegerField(null=True)
    # The lease of the latest pass, if that pass suspended the run. It tells a cached pass that no other has run.
    # Whatever else changes the checkpoints of a suspended run, apart from a sender, has to clear it.
    suspended_by = models.CharField(max_length=32, null=True)
    # What the middleware captured when the run started. `captures.py` writes and reads this.
    captured = EncryptedTextField(null=True)
    # A signal was routed to the run since its last claim.
    woken = models.BooleanField(default=False)
    # The workflow has called ctx.compensate(). A run of format 1 or 2 does not record this.
    has_undo = models.BooleanField(null=True)
    # Says which on_commit callback of an atomic step raised, until someone dismisses it.
    callback_error = MessageField(null=True)
    # The run has been cancelled, and ends once a pass has run its undo steps.
    cancelling = models.BooleanField(default=False)
    # The deadline in microseconds, if it was given as a length of time.
    deadline_span = models.BigIntegerField(null=True)
    # NULL until the deadline has been acted on. Then True, or False if the run was already being cancelled or undone.
    expired = models.BooleanField(null=True)
    # How many leases have expired since the last new checkpoint.
    crashes = models.IntegerField(default=0)
    # How many passes in a row were blocked or dropped. Each one lengthens the wait before the next try.
    failed_passes = models.IntegerField(default=0, db_column="setbacks")
    # The checkpoint that retry() reopens.
    failed_position = models.IntegerField(null=True)
    # Set instead of `failed_position` if the workflow caught that checkpoint's error, or made calls after it. Only a
    # forced retry reopens that checkpoint.
    cause_position = models.IntegerField(null=True)
    # While the run is failed or blocked: a digest from `failure_causes.py`. NULL if an earlier release failed it.
    failure_cause = models.CharField(max_length=32, null=True)
    # NULL unless checkpoints were ever set aside. See `RewindState`.
    rewind_state = JSONTextField(null=True, db_column="mended")
    # Why the run's failure needs no attention: someone has DISMISSED it, or it was PASSED_ON to the parent.
    acknowledged = models.CharField(max_length=16, null=True, db_column="excused")
    # A signal that may restart the run has been routed, so the run has to look for such signals when it completes.
    restartable = models.BooleanField(default=False, db_default=False)
    # The token of the latest such signal that the run took. Unlike a checkpoint, this survives continue_as_new.
    restart_token = models.CharField(max_length=255, null=True)

    tenant_source = models.F("tenant")
    name_fields = ("pk", "id", "parent", "parent_id")

    unscoped = RunQuerySet.as_manager()
    objects = TenantManager.from_queryset(RunQuerySet)()

    if TYPE_CHECKING:
        # Django adds these. Type checkers without its plugin have to be told.
        checkpoints: RelatedManager[Checkpoint]
        children: RelatedManager["Run"]
        approvals: RelatedManager[Any]
        audit_entries: RelatedManager[Any]

    class Meta(TenantMeta):
        db_table = "durable_runs"
        verbose_name = _("run")
        verbose_name_plural = _("runs")
        permissions = [
            ("send_signal", _("Can send signals and updates")),
            ("rewind_run", _("Can rewind runs")),
            ("forget_run", _("Can forget every run about an object")),
        ]
        indexes = [
            models.Index(name="durable_run_due", fields=["due_at"], condition=Q(due_at__isnull=False)),
            models.Index(*lane_sql.COLUMNS, LANE_DUE, name="durable_run_lane", condition=IN_A_LANE),
            models.Index(name="durable_run_created", fields=["created_at", "id"]),
            models.Index(
                name="durable_run_tenant", fields=["tenant", "created_at", "id"], condition=Q(tenant__isnull=False)
            ),
            models.Index(name="durable_run_status", fields=["status", "created_at"]),
            models.Index(name="durable_run_ended", fields=["ended_at", "status"], condition=Q(ended_at__isnull=False)),
            models.Index(
                name="durable_run_trouble",
                fields=["status", "workflow", "created_at", "id"],
                condition=_UNACKNOWLEDGED_FAILURE,
            ),
            models.Index(
                name="durable_run_cause",
                fields=["status", "workflow", "failure_cause", "created_at", "id"],
                condition=_UNACKNOWLEDGED_FAILURE,
            ),
            models.Index(name="durable_run_callback", fields=["id"], condition=Q(callback_error__isnull=False)),
            models.Index(
                name="durable_run_deadline",
                fields=["deadline_at"],
                condition=Q(deadline_at__isnull=False, ended_at__isnull=True, expired__isnull=True),
            ),
            models.Index(
                name="durable_run_retention",
                fields=["workflow", "status", "ended_at"],
                condition=Q(ended_at__isnull=False),
            ),
            models.Index(name="durable_run_workflow", fields=["workflow", "created_at"]),
            models.Index(name="durable_run_parent", fields=["parent"], condition=Q(parent__isnull=False)),
            models.Index(
                name="durable_run_subject",
                fields=["subject_id", "subject_type"],
                condition=Q(subject_id__isnull=False),
            ),
        ]
        constraints = [
            models.CheckConstraint(
                name="durable_run_state",
                condition=(
                    Q(status="running", lease__isnull=False, due_at__isnull=False, ended_at__isnull=True)
                    | Q(
                        status__in=["pending", "suspended", "blocked"],
                        lease__isnull=True,
                        ended_at__isnull=True,
                    )
                    | Q(status__in=ENDED, lease__isnull=True, due_at__isnull=True, ended_at__isnull=False)
                ),
            )
        ]

    def __str__(self) -> str:
        return self.id

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    @property
    def subject(self) -> Any:
        """The first model instance that the run is about, or None if there is none or it is gone."""
        return next(iter(self._load(self.subject_keys(others=False))), None)

    @property
    def subjects(self) -> list[Any]:
        """The model instances that the run is about, without those that are gone."""
        return self._load(self.subject_keys())

    def subject_keys(self, *, others: bool = True) -> list[SubjectKey]:
        if self.subject_type is None:
            return []
        first = SubjectKey(self.subject_type, self.subject_id, self.subject_db)
        return [first, *(linked_subjects(run=self.pk, is_inherited=False) if others else ())]

    def _load(self, keys: list[SubjectKey]) -> list[Any]:
        # A run with no tenant may be from before TENANCY, when its subject was read under the caller's tenant.
        with tenancy.activated_if_any(self.tenant if keys else None):
            return [each for each in map(subjects.load, keys) if each is not None]

    @property
    def audit(self) -> list[Any]:
        """Who has done what to the run, oldest first."""
        return list(self.audit_entries.all())

    @property
    def labels(self) -> dict[str, Any]:
        """The run's labels, by name."""
        return labels.loads(self.labels_json)

    @property
    def progress(self) -> tuple[int, int] | None:
        """The progress of the run's latest `ctx.map()`: how many children have ended in any way, and the total."""
        maps = Checkpoint.unscoped.filter(run=self.pk, kind="map", detail__isnull=False).order_by("-position")
        counts = maps.values_list("detail", flat=True).first()
        return None if not isinstance(counts, dict) else (counts["done"], counts["total"])

    @property
    def live_url(self) -> str:
        """A signed path, valid for an hour, for server-sent events of the run's status, progress and chunks."""
        began = instants.from_datetime(self.created_at)
        return live_address.path_for(self.pk, live_address.identity_of(self.first_generation or self.generation, began))

    def wait(self, timeout: Duration | None = None) -> "Run":
        """Wait until the run has ended or is blocked, then refresh this instance and return it."""
        span = timeout_span(timeout)
        if clock.override:
            clock.override.drain()
            span = 0
        elif db.in_transaction():
            raise ConfigError(
                "run.wait() inside a transaction could never see a worker's progress. "
                "Call it after the atomic() block, or under the test kit's Harness."
            )
        deadline = time.monotonic() + (float("inf") if span is None else span / instants.SECOND)
        pause = 0.005
        while True:
            status = Run.unscoped.only("status").named(self.id).status
            if status in (*ENDED, "blocked"):
                break
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                hint = "Advance the clock or send its signal." if clock.override else "Is a worker running?"
                raise RunTimeoutError(f"Run {self.id!r} is still {status}. {hint}")
            time.sleep(min(pause, seconds_left))
            pause = min(pause * 1.5, 0.25)
        self.refresh_from_db()
        return self
