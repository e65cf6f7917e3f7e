"""Starting, reading, cancelling and retrying runs."""

import json
import uuid
from functools import cache
from typing import Any

from django.db.models import Model

from django_durable import db, instants
from django_durable.definition.workflows import Workflow, resolve
from django_durable.engine import endings, runs
from django_durable.errors import RunConflictError
from django_durable.models import Approval, Checkpoint, Run
from django_durable.models.run import subject_key
from django_durable.names import check_name


@db.needs_tables
def start(
    workflow: Workflow[Any] | str,
    input: Any = None,
    *,
    run_id: str | None = None,
    subject: Model | None = None,
) -> Run:
    """Start a run, or return the one that has this `run_id` untouched."""
    definition = resolve(workflow)
    run_id = str(uuid.uuid4()) if run_id is None else check_name(run_id, "run id")
    text = definition._encode_input(input)
    about = (None, None) if subject is None else subject_key(subject)
    while True:
        if columns := runs.create(definition, run_id, text, subject=about):
            return _new_run(columns)
        # It can have been pruned since the insert found it.
        if existing := Run.objects.filter(pk=run_id).first():
            if existing.workflow != definition.name:
                raise RunConflictError(
                    f"Run {run_id!r} already exists, for workflow {existing.workflow!r} and not "
                    f"{definition.name!r}. Use another run id."
                )
            return existing


def _new_run(columns: dict[str, Any]) -> Run:
    moment = instants.to_datetime(columns["created_at"])
    values = {**_defaults(), **columns, "input": json.loads(columns["input"]), "created_at": moment, "due_at": moment}
    return Run.from_db(db.alias(), values, list(values.values()))


@cache
def _defaults() -> dict[str, Any]:
    return {field.attname: field.get_default() for field in Run._meta.concrete_fields}


@db.needs_tables
def get_run(run_id: str) -> Run:
    """The run as it stands now, or RunNotFoundError."""
    return Run.objects.named(run_id)


@db.needs_tables
def cancel(run_id: str, *, compensate: bool = False) -> bool:
    """End a run and its children, after their undo steps if `compensate`. False if it had ended."""
    with db.transaction():
        run = Run.objects.locked().named(run_id)
        if run.has_ended:
            return False
        endings.cancel([run.pk], compensate=compensate)
        if run.parent_id and not compensate:
            endings.tell_parent(run.pk)
    return True


@db.needs_tables
def retry(run_id: str) -> bool:
    """Continue a failed or blocked run, or make a replaced waiter wait again. False if there is nothing to retry."""
    with db.transaction():
        run = Run.objects.locked().named(run_id)
        checkpoints = Checkpoint.objects.filter(run=run.pk)
        if run.status == "running" or (run.status == "failed" and checkpoints.filter(kind="undo").exists()):
            return False
        if not checkpoints.replaced().update(replaced_by="") and run.status not in ("failed", "blocked"):
            return False
        if run.failed_position is not None:
            _reopen(checkpoints.get(position=run.failed_position))
        if run.status == "failed":
            Approval.objects.filter(run=run.pk, status="closed").update(status="open")
        Run.objects.filter(pk=run.pk).update(
            status="pending",
            due_at=db.now(),
            ended_at=None,
            error="",
            failed_position=None,
            setbacks=0,
            crashes=0,
        )
        db.notify()
    return True


def _reopen(checkpoint: Checkpoint) -> None:
    """It keeps its position, so that no other step can be given its idempotency key."""
    row = Checkpoint.objects.filter(pk=checkpoint.pk)
    if checkpoint.status == "failed":
        row.update(status="retrying", attempts=0, error=None, wake_at=db.now(), ended_at=None)
    else:
        detail = {**checkpoint.detail, "reopened": True}
        row.update(status="waiting", detail=detail, wake_at=None, replaced_by="", ended_at=None)


@db.needs_tables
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
