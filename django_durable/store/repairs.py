"""What an operator does to get a run going again."""

from collections.abc import Sequence
from typing import NamedTuple

from django.db.models import Exists, OuterRef, Subquery
from django.utils.translation import gettext as _

from django_durable import db
from django_durable.models import Checkpoint, Run
from django_durable.models.run import RunQuerySet
from django_durable.names import CHILD_PREFIX, MAP_PREFIX
from django_durable.store import fanouts, reopening
from django_durable.store.cuts import DISOWNED_PREFIX
from django_durable.store.failures import is_blocked_over_arguments
from django_durable.store.families import lock_for_repair
from django_durable.store.reopening import Refused, Reopening


class RetryPlan(NamedTuple):
    # Why `retry()` would return False, with or without `force`. Empty if it would not.
    refusal: str = ""
    # A plain retry would replay the history as it is, and meet the same failure.
    needs_force: bool = False
    # What `force` would set aside, in the run and in the children that failed it. They come without their values.
    set_aside: Sequence[Checkpoint] = ()
    # Why the retry may not help, although it can be made.
    doubt: str = ""
    # `force` would accept the arguments of its calls as they are now.
    may_accept_arguments: bool = False


def plan_retry(run: Run) -> RetryPlan:
    """It changes nothing, and takes no lock."""
    try:
        failures = _survey(run, force=True, locks=False).failures
    except Refused as refusal:
        return RetryPlan(str(refusal))
    cuts = [failure.cut for _run, failure in failures if failure.cut]
    doubt = ""
    if any(each.status == "failed" and failure.checkpoint is None for each, failure in failures):
        doubt = _(
            "The error came from the workflow's own code, and a retry gives it the same answers. "
            "That helps only if the code has changed. Otherwise rewind to the checkpoint whose answer was wrong."
        )
    elif is_blocked_over_arguments(run):
        doubt = _("Unless the code has been corrected, it is blocked again. A forced retry accepts the arguments.")
        return RetryPlan(doubt=doubt, may_accept_arguments=True)
    elif run.status == "blocked" and run.due_at:
        doubt = _(
            "It is tried again by itself, and stays blocked until the cause is mended. "
            "If the code has changed for good, rewind to the checkpoint where it differs."
        )
    return RetryPlan("", bool(cuts), [each for cut in cuts for each in cut.doomed], doubt)


def parent_warning(run: Run) -> str:
    """Why an ended child that goes on would do so for nothing. Empty if its parent would hear, or never asked."""
    if not (run.has_ended and run.parent_id and (token := run.parent_token)):
        return ""
    if token.startswith(DISOWNED_PREFIX):
        return _("Its parent was rewound to before this run's start, and will not hear of it again.")
    if token.startswith(MAP_PREFIX) and Run.objects.filter(pk=run.parent_id, waiters__token=token).exists():
        return ""
    history = Checkpoint.objects.filter(run=run.parent_id)
    if undone := ", ".join(history.filter(kind="undo").values_list("name", flat=True)[:5]):
        return _("Its parent has already acted, with undo steps: %(names)s. Repair the parent instead.") % {
            "names": undone
        }
    has_gone_by = Run.objects.filter(pk=run.parent_id, status="completed").exists()
    if has_gone_by and token.startswith(CHILD_PREFIX) and not history.filter(token=token).exists():
        return ""
    return _("Its parent has been told how this run ended, and may have acted on that. Repair the parent instead.")


def retry(run_id: str, *, force: bool = False) -> bool:
    """Make the run pending, and reopen the checkpoint that stopped it. False if that cannot be done."""
    with db.transaction():
        run = lock_for_repair(run_id)
        try:
            found = _survey(run, force=force, locks=True)
        except Refused:
            return False
        if force and is_blocked_over_arguments(run):
            _accept_arguments(run)
        fanouts.uncount(run)
        Checkpoint.objects.filter(run=run.pk).replaced().update(replaced_by="")
        found.apply()
    return True


def _accept_arguments(run: Run) -> None:
    """The checkpoints so far are no longer checked. Those that follow are."""
    checkpoints = Checkpoint.objects.filter(run=run.pk)
    checkpoints.exclude(stamp=None).update(stamp=None)
    blocking = checkpoints.filter(position=run.failed_position or 0)
    if detail := blocking.values_list("detail", flat=True).first():
        blocking.update(detail={key: value for key, value in detail.items() if key != "changed"})


def nothing_to_retry(run: Run) -> str:
    reason = _("It is %(status)s, and has nothing to retry. To do a part of it again, rewind it.")
    return reason % {"status": run.get_status_display().lower()}


def _survey(run: Run, *, force: bool, locks: bool) -> Reopening:
    checkpoints = Checkpoint.objects.filter(run=run.pk)
    if run.status == "failed" and checkpoints.filter(kind="undo").exists():
        raise Refused(_("Its undo steps have run, so it cannot go on from where it failed. Rewind it to the start."))
    if run.status == "running" or not (run.status in ("failed", "blocked") or checkpoints.replaced().exists()):
        raise Refused(nothing_to_retry(run))
    found = Reopening(force=force, locks=locks)
    found.add_stopped(run)
    return found


def retry_simple_ones(runs: RunQuerySet, *, dry_run: bool) -> list[str]:
    """Retry at one stroke those that a step failed, with no branch, undo step or relative to see to. Returns them."""
    if dry_run:
        return list(_simple_failures(runs))
    with db.transaction():
        # Waiting for one would hold up all the others.
        locked = Run.objects.filter(pk__in=list(_simple_failures(runs))).locked(skip=True)
        # Asked again, since another repair may have committed while the locks were being taken.
        steps = _simple_failures(runs.filter(pk__in=list(locked.values_list("pk", flat=True))))
        reopening.reopen_steps(Checkpoint.objects.filter(pk__in=steps.values()))
        reopening.make_due(list(steps))
    return list(steps)


def _simple_failures(runs: RunQuerySet) -> dict[str, int]:
    """Each such run's failed step.

    Nothing is joined. If the tables were empty when they were last analysed, PostgreSQL would join them so that each
    run is read once for every other.
    """
    step = Checkpoint.objects.filter(kind="step", seen=None, run=OuterRef("pk"), position=OuterRef("failed_position"))
    has_children = Exists(Run.objects.filter(parent=OuterRef("pk")))
    failed = runs.filter(status="failed").exclude(parent_token__startswith=MAP_PREFIX)
    rows = failed.values_list("pk", Subquery(step.values("pk")), reopening.HAS_UNDONE, has_children)
    return {run_id: step_id for run_id, step_id, *obstacles in rows if step_id and not any(obstacles)}


def wake_now(run_id: str, position: int) -> bool:
    """Cut short the sleep, or the step's backoff, at `position`. False if the run is no longer there."""
    with db.transaction():
        run = Run.objects.locked().named(run_id)
        timers = Checkpoint.objects.filter(run=run.pk, position=position, status__in=["sleeping", "retrying"])
        now = db.now()
        if run.status != "suspended" or not timers.update(wake_at=now):
            return False
        Run.objects.filter(pk=run.pk).update(due_at=now)
        db.notify()
    return True
