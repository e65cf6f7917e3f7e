"""Creating runs, and the small changes that a pass makes to its own."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from django_durable import db, instants
from django_durable.db import run_sql
from django_durable.db.dialects import to_json
from django_durable.definition.definitions import Definition
from django_durable.models import Checkpoint, Run
from django_durable.models.run import FORMAT

Pair = tuple[str, str] | tuple[None, None]


class NewRun(NamedTuple):
    run_id: str
    input: str
    # It is not due until `release` says so.
    held: bool = False


def new_generation() -> str:
    return secrets.token_hex(12)


def create(
    workflow: Definition, runs: Sequence[NewRun], *, subject: Pair = (None, None), parent: Pair = (None, None)
) -> list[dict[str, Any]]:
    """Insert those of the runs whose id is free, and return their columns. `parent` is its id and its token."""
    shared = {
        "workflow": workflow.name,
        "version": workflow.version,
        "queue": workflow.queue,
        "format": FORMAT,
        "subject_type": subject[0],
        "subject_id": subject[1],
        "parent_id": parent[0],
        "parent_token": parent[1],
    }
    made = run_sql.insert(rows=to_json([{**run._asdict(), "generation": new_generation()} for run in runs]), **shared)
    if made:
        db.notify()
    return [{**shared, "id": run_id, "generation": generation, "created_at": at} for run_id, generation, at in made]


def release(run_ids: Sequence[str], now: int) -> None:
    """Make held runs due."""
    Run.objects.filter(pk__in=run_ids, due_at=None, ended_at=None, lease=None, cancelling=False).update(due_at=now)
    db.notify()


def keep_patches(run_id: str, answers: dict[str, bool]) -> None:
    Run.objects.filter(pk=run_id).update(patches=answers)


def forgive_crashes(run_id: str) -> None:
    Run.objects.filter(pk=run_id).update(crashes=0)


def first_checkpoint_at(run_id: str) -> int:
    moments = Checkpoint.objects.filter(run=run_id).order_by("position").values_list("created_at", flat=True)
    return instants.from_datetime(moments[0])
