"""The rules of a retry. Call them through `plans.py`."""

from collections.abc import Sequence

from django.db.models import Exists, OuterRef, Subquery
from django.utils.translation import gettext as _

from django_durable import db
from django_durable.features.children import maps
from django_durable.features.children.tokens import CHILD_PREFIX, DISOWNED_PREFIX, MAP_PREFIX
from django_durable.features.repairs import reopening
from django_durable.features.repairs.failures import is_blocked_by_crashes, is_blocked_over_arguments
from django_durable.features.repairs.reopening import Refused, Reopening
from django_durable.features.repairs.types import PreparedRepair, RepairPlan, Retry
from django_durable.runs import actors
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import Run, RunQuerySet


def prepare(run: Run, retry: Retry, *, lock_children: bool) -> PreparedRepair:
    """Work out a retry. Raise Refused if no kind of retry applies to the run."""
    checkpoints = Checkpoint.unscoped.filter(run=run.pk)
    if run.status == "failed" and checkpoints.filter(kind="undo").exists():
        raise Refused(_("Its undo steps have run, so it cannot go on from where it failed. Rewind it to the start."))
    has_stopped = run.status in ("failed", "blocked") or checkpoints.replaced().exists()
    if run.status == "running" or not has_stopped:
        raise Refused(nothing_to_retry(run))

    # A plain retry is worked out as a forced one too, to find out whether it needs force.
    found = Reopening(force=retry.force or not retry.as_is, lock_children=lock_children)
    found.add_stopped(run)
    truncations = [failure.truncation for _run, failure in found.failures if failure.truncation]
    plan = RepairPlan(
        set_aside=[checkpoint for each in truncations for checkpoint in each.removed],
        needs_force=bool(truncations),
        may_accept_arguments=is_blocked_over_arguments(run),
        doubt=_doubt(run, found),
    )
    if plan.needs_force and not retry.force:
        plan = plan._replace(refusal=needs_force(plan.steps))

    def make_changes() -> None:
        was_interrupted = is_blocked_by_crashes(run)
        if retry.force and plan.may_accept_arguments:
            _accept_arguments(run)
        maps.uncount(run)
        was_replaced = checkpoints.replaced().update(replaced_by="")
        if was_replaced and run.status == "blocked" and run.format >= 3:
            reopening.restart_due_timers(run)
        found.apply()
        if was_interrupted:
            # This tells the next pass to finish the step that was interrupted, even in a branch that has lost.
            Run.unscoped.filter(pk=run.pk).update(failed_passes=1)

    return PreparedRepair(plan, make_changes)


def _doubt(run: Run, found: Reopening) -> str:
    """Return why the retry may not help, or ""."""
    if any(each.status == "failed" and failure.checkpoint is None for each, failure in found.failures):
        return _(
            "The error came from the workflow's own code, and a retry gives it the same answers. "
            "That helps only if the code has changed. Otherwise rewind to the checkpoint whose answer was wrong."
        )
    if is_blocked_over_arguments(run):
        return _("Unless the code has been corrected, it is blocked again. A forced retry accepts the arguments.")
    if run.status == "blocked" and run.due_at:
        return _(
            "It is tried again by itself, and stays blocked until the cause is fixed. "
            "If the code has changed for good, rewind to the checkpoint where it differs."
        )
    return ""


def needs_force(steps: Sequence[str]) -> str:
    """Return the refusal for a retry that needs force. `steps` are the steps that followed the failure."""
    if not steps:
        return _("The workflow caught the failure, so a plain retry would meet it again. Force the retry, or rewind.")
    reason = _("Steps followed the failure (%(names)s), so a plain retry would meet it again. Force it, or rewind.")
    return reason % {"names": ", ".join(steps)}


def parent_warning(run: Run) -> str:
    """Return a warning that repairing this ended child will not affect its parent.

    Return "" if the parent would get the new outcome, or never waited for the child.
    """
    token = run.parent_token
    if not (run.has_ended and run.parent_id and token):
        return ""
    if token.startswith(DISOWNED_PREFIX):
        return _("Its parent was rewound to before this run's start, and will not hear of it again.")
    if token.startswith(MAP_PREFIX) and Run.unscoped.filter(pk=run.parent_id, waiters__token=token).exists():
        return ""
    history = Checkpoint.unscoped.filter(run=run.parent_id)
    undo_names = ", ".join(history.filter(kind="undo").values_list("name", flat=True)[:5])
    if undo_names:
        warning = _("Its parent has already acted, with undo steps: %(names)s. Repair the parent instead.")
        return warning % {"names": undo_names}
    parent_completed = Run.unscoped.filter(pk=run.parent_id, status="completed").exists()
    if parent_completed and token.startswith(CHILD_PREFIX) and not history.filter(token=token).exists():
        return ""
    return _("Its parent has been told how this run ended, and may have acted on that. Repair the parent instead.")


def _accept_arguments(run: Run) -> None:
    """Stop checking the arguments of the run's existing checkpoints. Later checkpoints are still checked."""
    checkpoints = Checkpoint.unscoped.filter(run=run.pk)
    checkpoints.exclude(stamp=None).update(stamp=None)
    blocking = checkpoints.filter(position=run.failed_position or 0)
    detail = blocking.values_list("detail", flat=True).first()
    if detail:
        blocking.update(detail={key: value for key, value in detail.items() if key != "changed"})


def nothing_to_retry(run: Run) -> str:
    """Return the refusal for a run whose status does not allow a retry."""
    reason = _("It is %(status)s, and has nothing to retry. To do a part of it again, rewind it.")
    return reason % {"status": run.get_status_display().lower()}


def retry_simple_ones(runs: RunQuerySet, *, dry_run: bool) -> list[str]:
    """Retry together the runs that failed at a step and need no other change. Return their ids.

    This is the fast path of a bulk retry. It leaves out a run that failed in a branch, has undo steps or children, or
    is a child in a map.
    """
    if dry_run:
        return list(_simple_failures(runs))
    with db.transaction(savepoint=False):
        # Skip locked runs, since waiting for one would hold up all the others.
        locked = Run.unscoped.filter(pk__in=list(_simple_failures(runs))).locked(skip=True)
        # Query again, since another repair may have committed while the locks were being taken.
        steps = _simple_failures(runs.filter(pk__in=list(locked.values_list("pk", flat=True))))
        reopening.reopen_steps(Checkpoint.unscoped.filter(pk__in=steps.values()))
        reopening.make_due(list(steps))
        actors.record("retry", list(steps))
    return list(steps)


def _simple_failures(runs: RunQuerySet) -> dict[str, int]:
    """Return the id of the failed step's checkpoint, by run id, for the runs that `retry_simple_ones` can retry.

    The query uses subqueries and no join. If the tables were empty when they were last analysed, PostgreSQL would join
    them so that each run is read once for every other run.
    """
    step = Checkpoint.unscoped.filter(kind="step", seen=None, run=OuterRef("pk"), position=OuterRef("failed_position"))
    step = step.filter(status="failed")
    has_children = Exists(Run.unscoped.filter(parent=OuterRef("pk")))
    failed = runs.filter(status="failed").exclude(parent_token__startswith=MAP_PREFIX)
    rows = failed.values_list("pk", Subquery(step.values("pk")), reopening.HAS_UNDO_STEPS, has_children)
    return {run_id: step_id for run_id, step_id, *complications in rows if step_id and not any(complications)}


def wake_now(run_id: str, position: int) -> bool:
    """End the sleep, or the step's backoff, at `position` now. Return False if the run is not waiting there."""
    with db.transaction():
        run = Run.unscoped.locked().named(run_id)
        timers = Checkpoint.unscoped.filter(run=run.pk, position=position, status__in=["sleeping", "retrying"])
        now = db.now()
        if run.status != "suspended" or not timers.update(wake_at=now):
            return False
        Run.unscoped.filter(pk=run.pk).update(due_at=now, suspended_by=None)
        db.notify()
    return True
