import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from django.db import models
from django.db.models import Exists, OuterRef
from django.utils.translation import gettext_lazy as _

from django_durable.models.base import PinnedModel, PinnedQuerySet
from django_durable.models.checkpoint import Checkpoint, Record
from django_durable.models.fields import InstantField
from django_durable.models.run import Run

COLUMNS = [field.attname for field in Record._meta.fields]


class Mended(NamedTuple):
    """What `Run.mended` holds."""

    # By path, for the steps that were kept and may yet run: the generation that their idempotency key comes from.
    generations: Mapping[str, str] = {}
    # The `seen` of the last outcome that was kept. The workflow is taken not to have been past it.
    last_seen: int | None = None
    # The bulk rewinds that have been applied, so that one which is run again passes the run by.
    batches: Sequence[str] = ()
    # The generation that the history began with. Digests of arguments and ctx.random() go on deriving from it.
    origin: str | None = None

    @staticmethod
    def read(text: str | None) -> "Mended":
        return Mended(**json.loads(text)) if text else _NEVER


_NEVER = Mended()


class SetAsideQuerySet(PinnedQuerySet["SetAside"]):
    def of(self, run: Run) -> Self:
        return self.none() if run.mended is None else self.filter(run=run.pk)

    def offered(self) -> Self:
        return self.filter(offer__isnull=False).order_by("offer")

    def orphaned(self) -> Self:
        """Their run was deleted by the released code, which knows nothing of this table."""
        return self.filter(~Exists(Run.objects.filter(pk=OuterRef("run"), mended__isnull=False)))


class SetAside(Record):
    """A checkpoint that a rewind or a forced retry took out of its run's history."""

    class Action(models.TextChoices):
        REWIND = "rewind", _("Rewind")
        RETRY = "retry", _("Forced retry")

    run = models.ForeignKey(Run, models.CASCADE, related_name="+", db_constraint=False, db_index=False)
    # Which of the run's repairs it was, from 1.
    round = models.IntegerField()
    action = models.CharField(_("set aside by"), max_length=16, choices=Action)
    set_aside_at = InstantField(_("set aside"))
    # While the signal that it had consumed is offered to the run again: its turn, lowest first.
    offer = models.BigIntegerField(null=True)

    objects = SetAsideQuerySet.as_manager()

    class Meta(PinnedModel.Meta):
        db_table = "durable_set_aside"
        verbose_name = _("checkpoint that was set aside")
        verbose_name_plural = _("checkpoints that were set aside")
        ordering = ["round", "position"]
        default_permissions = ()
        indexes = [models.Index(name="durable_set_aside_run", fields=["run", "round", "position"])]

    @property
    def checkpoint(self) -> Checkpoint:
        """As it was, unsaved, for whatever describes checkpoints."""
        return Checkpoint(run_id=self.run_id, **{name: getattr(self, name) for name in COLUMNS})
