"""Making ended runs go on from their own histories, down through their children.

A `Reopening` first finds all that it would touch, so that a refusal comes before any change.
"""

from collections.abc import Sequence

from django.db.models import Exists, OuterRef, Q
from django.utils.translation import gettext as _

from django_durable import db, hooks
from django_durable.features.children import maps
from django_durable.features.children import store as children_store
from django_durable.features.children.tokens import CHILD_PREFIX
from django_durable.features.repairs import truncation
from django_durable.features.repairs.failures import FailurePoint, failed_child, failure_of
from django_durable.features.repairs.models import SetAside
from django_durable.runs.batches import batches
from django_durable.runs.checkpoint_model import LOOP_TIMER, Checkpoint, CheckpointQuerySet
from django_durable.runs.hooks import RunHooks
from django_durable.runs.run_model import Run, RunQuerySet
from django_durable.signals.models import BufferedSignal

HAS_UNDONE = Exists(Checkpoint.objects.filter(run=OuterRef("pk"), kind="undo"))


class Refused(Exception):
    """With the reason, in words."""


class Reopening:
    def __init__(self, *, force: bool, locks: bool) -> None:
        self._force, self._locks = force, locks
        self.failures: list[tuple[Run, FailurePoint]] = []
        self._cancelled: list[str] = []
        self._maps: list[Checkpoint] = []
        # The children whose endings their parents are to hear afresh.
        self._awaited: list[str] = []

    def add_stopped(self, run: Run) -> None:
        """One that has failed or is blocked, or whose wait was replaced."""
        failure = failure_of(run)
        if failure.truncation and not self._force:
            failure = FailurePoint(None)
        self.failures.append((run, failure))
        if (checkpoint := failure.checkpoint) is None:
            return
        if checkpoint.kind == "map" and not _was_refused(checkpoint):
            self._add_map(checkpoint)
        elif child_id := failed_child(checkpoint):
            self._add_children(Run.objects.filter(pk=child_id), 1)
            self._awaited.append(child_id)
        for each in _seen_after(checkpoint).filter(kind="map", status="cancelled", detail__isnull=False):
            if not each.follows(checkpoint):
                self._add_map(each)

    def add_cancelled_with_parent(self, children: RunQuerySet) -> None:
        """Those of them that the cancel of their parent reached, and not one of their own."""
        token, same = OuterRef("parent_token"), {"run": OuterRef("parent")}
        on_offer = Exists(SetAside.objects.filter(token=token, **same).offered())
        heard = Exists(Checkpoint.objects.filter(token=token, **same)) | on_offer
        # Only a cancel with compensation has each child tell its parent.
        together = ~Exists(BufferedSignal.objects.filter(token=token)) | Q(cancelling=True, parent__cancelling=True)
        found = children.filter(together, ~heard, status="cancelled", parent_token__startswith=CHILD_PREFIX)
        for ids in batches(list(found.values_list("pk", flat=True))):
            self._add_children(Run.objects.filter(pk__in=ids), len(ids))
            self._awaited += ids

    def _add_map(self, checkpoint: Checkpoint) -> None:
        progress = checkpoint.detail
        members = maps.members_of(checkpoint.run_id, progress)
        self._add_children(members, progress["total"], failed_too=not progress.get("collects"))
        self._maps.append(checkpoint)

    def _add_children(self, children: RunQuerySet, count: int, *, failed_too: bool = True) -> None:
        statuses = dict((children.locked() if self._locks else children).values_list("pk", "status"))
        if len(statuses) < count:
            raise Refused(_("A child that it needs was deleted. Rewind to where that child was started."))
        stopped = children.exclude(status__in=["completed"] if failed_too else ["completed", "failed"])
        if undone := stopped.filter(HAS_UNDONE | Q(cancelling=True, ended_at=None)).values_list("pk", flat=True)[:1]:
            reason = _("Its child %(id)r was compensated. Rewind to where that child was started.")
            raise Refused(reason % {"id": undone[0]})
        for run in stopped.filter(status="failed").without_values():
            self.add_stopped(run)
        for ids in batches([pk for pk, status in statuses.items() if status == "cancelled"]):
            self._cancelled += ids
            for each in Checkpoint.objects.filter(run__in=ids, kind="map", detail__isnull=False).cut_short():
                self._add_map(each)
            self.add_cancelled_with_parent(Run.objects.filter(parent__in=ids))

    def apply(self) -> None:
        for run, failure in self.failures:
            report_cancelled_children(run)
            if failure.truncation:
                truncation.truncate(failure.truncation, SetAside.Action.RETRY)
            if failure.checkpoint:
                _reopen_from(failure.checkpoint)
        for ids in batches(self._cancelled):
            _take_up(Checkpoint.objects.filter(run__in=ids).cut_short())
        for ids in batches([*(run.pk for run, _failure in self.failures), *self._cancelled]):
            make_due(ids)
        for ids in batches(self._awaited):
            BufferedSignal.objects.filter(token__in=[CHILD_PREFIX + each for each in ids]).delete()
            for child_id in Run.objects.filter(pk__in=ids, status="completed").values_list("pk", flat=True):
                children_store.tell_parent(child_id)
        for checkpoint in self._maps:
            maps.reopen(checkpoint)


def make_due(run_ids: Sequence[str]) -> None:
    """The one place where a repair makes runs pending. A pass that holds one of them loses its lease."""
    runs = Run.objects.filter(pk__in=run_ids)
    ended = runs.filter(ended_at__isnull=False)
    for each in hooks.of(RunHooks):
        each.on_reopen(run_ids)
    # A run that is blocked on its way to being cancelled goes on that way.
    ended.filter(cancelling=True).update(cancelling=False)
    fresh = {
        "result": None,
        "error": "",
        "failed_position": None,
        "cause_position": None,
        "failed_passes": 0,
        "crashes": 0,
        "acknowledged": None,
    }
    runs.update(status="pending", due_at=db.now(), lease=None, ended_at=None, **fresh)
    db.notify()


def report_cancelled_children(run: Run) -> None:
    """Send the reports that format 1 left out: a child that was cancelled with an ancestor never told its parent."""
    if run.status != "failed":
        return
    children = Run.objects.filter(parent=run.pk, status="cancelled", parent_token__startswith=CHILD_PREFIX)
    unheard = children.exclude(parent_token__in=BufferedSignal.objects.filter(run=run.pk).values("token")).exclude(
        parent_token__in=Checkpoint.objects.filter(run=run.pk, token__isnull=False).values("token")
    )
    for child_id in unheard.values_list("pk", flat=True):
        children_store.tell_parent(child_id)


def reopen_steps(steps: CheckpointQuerySet) -> None:
    """They keep their positions, so that no other step can be given their idempotency keys."""
    steps.update(status="retrying", attempts=0, error=None, wake_at=db.now(), ended_at=None)


def _seen_after(checkpoint: Checkpoint) -> CheckpointQuerySet:
    history = Checkpoint.objects.filter(run=checkpoint.run_id)
    return history.filter(seen__gt=checkpoint.seen) if checkpoint.seen else history.none()


def _reopen_from(failure: Checkpoint) -> None:
    """In a branch, the failure also cancelled the calls of other branches, and steps in flight may have failed too."""
    if failure.seen:
        later = _seen_after(failure)
        _take_up(later.filter(status="cancelled"))
        for each in later.filter(kind="step", status="failed"):
            _reopen(each)
    _reopen(failure)


def _take_up(cancelled: CheckpointQuerySet) -> None:
    """A sleep keeps its time, and a map its children. Any other call begins again."""
    # A timer of asyncio's may be a timeout around the very call that is retried, so it starts again.
    lasting = Q(kind="sleep", wake_at__isnull=False) & ~Q(name=LOOP_TIMER)
    cancelled.exclude(lasting | Q(kind="map", detail__isnull=False)).delete()
    cancelled.filter(lasting, seen=None).update(status="sleeping", ended_at=None)
    cancelled.filter(lasting).update(status="sleeping", seen=0, ended_at=None)


def _reopen(checkpoint: Checkpoint) -> None:
    row = Checkpoint.objects.filter(pk=checkpoint.pk)
    row.filter(seen__gt=0).update(seen=0)
    if checkpoint.kind == "sleep" or _was_refused(checkpoint):
        row.delete()
    elif checkpoint.kind in ("step", "undo"):
        reopen_steps(row)
    elif checkpoint.kind != "map":
        detail = {**checkpoint.detail, "reopened": True}
        row.update(
            status="waiting", detail=detail, result=None, token=None, wake_at=None, replaced_by="", ended_at=None
        )


def _was_refused(checkpoint: Checkpoint) -> bool:
    """Return whether the call started no child, because the children's limit refused them."""
    return checkpoint.kind in ("child", "map") and checkpoint.status == "failed" and not checkpoint.detail
