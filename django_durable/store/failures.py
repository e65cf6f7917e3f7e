"""Which checkpoint a run failed at, and which calls it made after that."""

from collections.abc import Iterator
from typing import NamedTuple

from django.db.models import Q

from django_durable.errors import printable
from django_durable.models import Checkpoint, Run
from django_durable.names import CHILD_PREFIX
from django_durable.store.cuts import Cut


class Failure(NamedTuple):
    # None if the workflow's own code raised.
    checkpoint: Checkpoint | None
    # What has to be set aside before the checkpoint can be reopened. None if a plain retry reopens it.
    cut: Cut | None = None


def is_blocked_over_arguments(run: Run) -> bool:
    """Whether a call was given other arguments than its checkpoint's, or a step changed those that it was given."""
    if run.status != "blocked" or run.failed_position is None:
        return False
    return not Checkpoint.objects.filter(run=run.pk, position=run.failed_position, kind="undo").exists()


def failure_of(run: Run) -> Failure:
    checkpoints = Checkpoint.objects.filter(run=run.pk)
    if is_blocked_over_arguments(run):
        return Failure(None)
    if run.failed_position is not None:
        return Failure(checkpoints.get(position=run.failed_position))
    if run.status != "failed" or (failed := _named_in_error(run)) is None:
        return Failure(None)
    cut = Cut(run, [], [])
    for each in checkpoints.without_values():
        (cut.doomed if each.follows(failed) else cut.kept).append(each)
    # The released code gives no `failed_position` to a run that a child ended.
    was_not_caught = run.error.startswith("ChildError:") or "was the direct cause of" in run.error
    return Failure(failed, None if failed_child(failed) and was_not_caught and not cut.doomed else cut)


def failed_child(checkpoint: Checkpoint) -> str | None:
    """The id of the child whose failure a wait or a map recorded."""
    if checkpoint.kind == "map":
        return str(report["run_id"]) if (report := (checkpoint.detail or {}).get("failure")) else None
    token = checkpoint.token or ""
    return token.removeprefix(CHILD_PREFIX) if token.startswith(CHILD_PREFIX) else None


def _named_in_error(run: Run) -> Checkpoint | None:
    """A run's error tells of every exception in its chain, whatever calls were made while it was on its way."""
    candidates = Checkpoint.objects.filter(
        Q(status__in=["failed", "timed_out"]) | Q(status="completed", token__startswith=CHILD_PREFIX), run=run.pk
    )
    found = None
    for each in candidates.defer("result").order_by("-position").iterator(100):
        # Of failures in turn, it is the last that was not dealt with. Of failures side by side, the first.
        is_better = found is None or each.follows(found) or (not found.follows(each) and _order(each) < _order(found))
        if is_better and any(printable(words) in run.error for words in _words_for(each)):
            found = each
    return found


def _order(checkpoint: Checkpoint) -> float:
    return checkpoint.seen or float("inf")


def _words_for(checkpoint: Checkpoint) -> Iterator[str]:
    if child := failed_child(checkpoint):
        yield f"Child run {child!r} "
    elif checkpoint.status == "timed_out":
        labels = [checkpoint.name, *(token.removeprefix(CHILD_PREFIX) for token in checkpoint.detail["tokens"])]
        yield from (f"Nothing arrived for {label!r} " for label in labels)
    elif checkpoint.kind == "until":
        yield checkpoint.error["message"]
    elif checkpoint.kind == "step":
        kind, message = checkpoint.error["types"][0].rpartition(".")[2], checkpoint.error["message"]
        yield f'Step "{checkpoint.name}" failed with {kind}: ' + message.partition("\n")[0][:200].rstrip()
