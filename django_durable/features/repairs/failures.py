"""Which checkpoint a run failed at, and which calls it made after that."""

from typing import NamedTuple

from django_durable.features.children.tokens import CHILD_PREFIX
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import Run
from django_durable.runs.truncation import Truncation


class FailurePoint(NamedTuple):
    """Where a run failed, and what a retry has to set aside to get back there."""

    # None if the workflow's own code raised.
    checkpoint: Checkpoint | None
    # What has to be set aside before the checkpoint can be reopened. None if a plain retry reopens it.
    truncation: Truncation | None = None


def is_blocked_over_arguments(run: Run) -> bool:
    """Return whether the run is blocked because of a call's arguments.

    Either the call was given other arguments than its checkpoint's, or a step changed the ones that it was given.
    """
    if run.status != "blocked" or run.failed_position is None:
        return False
    # The other reasons to be blocked at a checkpoint are an undo step that failed and a wait that was replaced.
    blocking = Checkpoint.unscoped.filter(run=run.pk, position=run.failed_position)
    return not (blocking.filter(kind="undo") | blocking.replaced()).exists()


def is_blocked_by_crashes(run: Run) -> bool:
    """Return whether the run is blocked because its workers kept dying.

    Any other blocked run is retried automatically, or names the checkpoint that blocks it.
    """
    return run.status == "blocked" and run.due_at is None and run.failed_position is None


def failure_of(run: Run) -> FailurePoint:
    """Return the checkpoint that a retry would reopen, with the calls after it if the workflow went on."""
    checkpoints = Checkpoint.unscoped.filter(run=run.pk)
    if is_blocked_over_arguments(run):
        return FailurePoint(None)
    if run.failed_position is not None:
        return FailurePoint(checkpoints.get(position=run.failed_position))
    if run.status != "failed" or run.cause_position is None:
        return FailurePoint(None)
    failed = checkpoints.get(position=run.cause_position)
    truncation = Truncation(run, kept=[], removed=[])
    for each in checkpoints.without_values():
        part = truncation.removed if each.follows(failed) else truncation.kept
        part.append(each)
    return FailurePoint(failed, truncation)


def failed_child(checkpoint: Checkpoint) -> str | None:
    """Return the id of the child whose failure a wait or a map recorded, or None."""
    if checkpoint.kind == "map":
        report = (checkpoint.detail or {}).get("failure")
        return str(report["run_id"]) if report else None
    token = checkpoint.token or ""
    return token.removeprefix(CHILD_PREFIX) if token.startswith(CHILD_PREFIX) else None
