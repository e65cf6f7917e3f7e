"""The rules of a rewind. Call them through `plans.py`."""

from collections.abc import Sequence

from django.utils.translation import gettext as _

from django_durable.errors import ConfigError
from django_durable.features.children import maps
from django_durable.features.repairs import reopening, truncation
from django_durable.features.repairs.models import SetAside
from django_durable.features.repairs.reopening import Refused, Reopening
from django_durable.features.repairs.types import PreparedRepair, RepairPlan, Rewind
from django_durable.runs.batches import batches
from django_durable.runs.checkpoint_model import OPEN, Checkpoint
from django_durable.runs.run_model import Run
from django_durable.runs.truncation import Truncation

START = 1


def check_target(to: object) -> int | str:
    if isinstance(to, bool) or not isinstance(to, int | str):
        raise ConfigError(f"to={to!r} names no checkpoint. Pass a position, such as 3, or a checkpoint's name.")
    return to


def prepare(run: Run, rewind: Rewind, *, lock_children: bool) -> PreparedRepair:
    """Work out a rewind. Raise Refused if the run cannot be rewound to there."""
    cut, children = _survey(run, rewind.to, locks=lock_children)

    def make_changes() -> None:
        maps.uncount(run)
        reopening.report_cancelled_children(run)
        truncation.truncate(cut, SetAside.Action.REWIND, redeliver=rewind.redeliver, batch=rewind.batch)
        children.apply()
        if run.cancelling:
            Run.objects.filter(pk=run.pk).update(cancelling=False)
        # A run that has not begun may be delayed, or held back by its map.
        if run.status != "pending" or cut.removed or run.cancelling:
            reopening.make_due([run.pk])

    return PreparedRepair(RepairPlan(set_aside=cut.removed), make_changes)


def _survey(run: Run, to: int | str, *, locks: bool) -> tuple[Truncation, Reopening]:
    check_target(to)
    history = list(Checkpoint.objects.filter(run=run.pk).without_values())
    cut, children = Truncation(run, [], []), Reopening(force=False, locks=locks)
    target = None if to == START else _find(history, to)
    # Its first undo step may be under way, with no checkpoint yet.
    is_compensated = any(each.kind == "undo" for each in history) or (run.cancelling and not run.has_ended)
    if target and is_compensated and target is not history[0]:
        raise Refused(_("Its undo steps have taken back what came before. Rewind it to the start, position 1."))
    for each in history:
        (cut.removed if target is None or is_compensated or _is_from(each, target) else cut.kept).append(each)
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
