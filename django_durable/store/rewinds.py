"""Making a run go again from one of its checkpoints."""

from collections.abc import Sequence
from typing import NamedTuple

from django.utils.translation import gettext as _

from django_durable import db
from django_durable.errors import ConfigError, RewindError
from django_durable.models import Approval, Checkpoint, Run, SetAside
from django_durable.models.checkpoint import OPEN
from django_durable.store import cuts, fanouts, reopening
from django_durable.store.cuts import Cut
from django_durable.store.families import batches, lock_for_repair
from django_durable.store.reopening import Refused, Reopening

START = 1


class RewindPlan(NamedTuple):
    # What `rewind()` would raise. Empty if it would not.
    refusal: str = ""
    # What it would set aside. They come without their values.
    set_aside: Sequence[Checkpoint] = ()


def check_target(to: object) -> int | str:
    if isinstance(to, bool) or not isinstance(to, int | str):
        raise ConfigError(f"to={to!r} names no checkpoint. Pass a position, such as 3, or a checkpoint's name.")
    return to


def plan_rewind(run: Run, to: int | str) -> RewindPlan:
    """It changes nothing, and takes no lock."""
    try:
        return RewindPlan("", _survey(run, to, locks=False)[0].doomed)
    except Refused as refusal:
        return RewindPlan(str(refusal))


def rewind(run_id: str, to: int | str, *, redeliver: bool = True, batch: str | None = None) -> None:
    """The run remembers a `batch`, in the same transaction."""
    with db.transaction():
        run = lock_for_repair(run_id)
        try:
            cut, children = _survey(run, to, locks=True)
        except Refused as refusal:
            raise RewindError(f"Run {run.pk!r} was not rewound. {refusal}") from None
        fanouts.uncount(run)
        reopening.report_cancelled_children(run)
        cuts.apply(cut, SetAside.Action.REWIND, redeliver=redeliver, batch=batch)
        children.apply()
        if run.cancelling:
            Run.objects.filter(pk=run.pk).update(cancelling=False)
            Approval.objects.filter(run=run.pk, status="closed").update(status="open")
        # One that has not begun may be delayed, or held back by its map.
        if run.status != "pending" or cut.doomed or run.cancelling:
            reopening.make_due([run.pk])


def _survey(run: Run, to: int | str, *, locks: bool) -> tuple[Cut, Reopening]:
    check_target(to)
    history = list(Checkpoint.objects.filter(run=run.pk).without_values())
    cut, children = Cut(run, [], []), Reopening(force=False, locks=locks)
    target = None if to == START else _find(history, to)
    # Its first undo step may be under way, with no checkpoint yet.
    is_compensated = any(each.kind == "undo" for each in history) or (run.cancelling and not run.has_ended)
    if target and is_compensated and target is not history[0]:
        raise Refused(_("Its undo steps have taken back what came before. Rewind it to the start, position 1."))
    for each in history:
        (cut.doomed if target is None or is_compensated or _is_from(each, target) else cut.kept).append(each)
    if run.status == "cancelled":
        for ids in batches(list(cut.results(cut.kept, "child").values())):
            children.add_cancelled_with_parent(Run.objects.filter(pk__in=ids))
    return cut, children


def _find(history: Sequence[Checkpoint], to: int | str) -> Checkpoint:
    for each in reversed(history):
        if each.position == to or (each.name == to and each.kind != "undo"):
            return each
    if isinstance(to, int):
        raise Refused(_("It has no checkpoint at position %(to)d. Choose one from its history.") % {"to": to})
    raise Refused(_("It has no checkpoint named %(to)r. Choose one from its history.") % {"to": to})


def _is_from(checkpoint: Checkpoint, target: Checkpoint) -> bool:
    """Among branches, what counts is the order in which the workflow saw outcomes, and not their positions."""
    if checkpoint is target or checkpoint.follows(target):
        return True
    if checkpoint.seen is None or target.seen is None:
        return False
    if checkpoint.seen:
        return 0 < target.seen < checkpoint.seen
    # Another branch's call that is still open goes on undisturbed.
    return checkpoint.status == "cancelled" or (checkpoint.status not in OPEN and target.seen > 0)
