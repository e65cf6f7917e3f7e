"""Creating runs, and the small changes that a pass makes to its own."""

import secrets
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from django_durable import db, hooks, instants
from django_durable.db.dialects import to_json
from django_durable.definition.definitions import Definition
from django_durable.definition.limit import LimitQueue
from django_durable.durations import NO_DELAY, Delay
from django_durable.runs import run_sql
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.hooks import RunHooks
from django_durable.runs.run_model import FORMAT, Run

Pair = tuple[str, str] | tuple[None, None]
# The columns that runs which are created together have in common.
SharedColumns = dict[str, Any]


class NewRun(NamedTuple):
    run_id: str
    input: str
    # It is not due until `release` says so.
    held: bool = False
    # That of its workflow's limit. If it is not given, the run joins it in its first pass.
    line: LimitQueue | None = None


def new_generation() -> str:
    return secrets.token_hex(12)


def shared_columns(
    workflow: Definition,
    *,
    subject: Pair = (None, None),
    parent: Pair = (None, None),
    queue: str | None = None,
    priority: int | None = None,
    captured: str | None = None,
    format: int = FORMAT,
) -> SharedColumns:
    """`parent` is its id and its token."""
    return {
        "workflow": workflow.name,
        "version": workflow.version,
        "queue": queue or workflow.queue,
        "keeps_queue": queue is not None,
        "priority": workflow.priority if priority is None else priority,
        "format": format,
        "subject_type": subject[0],
        "subject_id": subject[1],
        "parent_id": parent[0],
        "parent_token": parent[1],
        "captured": captured,
    }


def create(workflow: Definition, runs: Sequence[NewRun], **options: Any) -> list[dict[str, Any]]:
    """With the options of `shared_columns`."""
    return insert(shared_columns(workflow, **options), runs)


def insert(terms: SharedColumns, runs: Sequence[NewRun], delay: Delay = NO_DELAY) -> list[dict[str, Any]]:
    """Insert those of the runs whose id is free, and return their columns."""
    # One that is not due yet would hold up those behind it.
    lines = {run.run_id: run.line for run in runs if run.line and not run.held and delay == NO_DELAY}
    rows = [
        {"run_id": run_id, "input": input, "held": held or run_id in lines, "generation": new_generation()}
        for run_id, input, held, _ in runs
    ]
    with db.transaction(savepoint=False) if lines else nullcontext():
        made = run_sql.insert(rows=to_json(rows), delay=delay.span, not_before=delay.moment, **terms)
        if lines and (joining := {run_id: lines[run_id] for run_id, *_ in made if run_id in lines}):
            for each in hooks.of(RunHooks):
                each.on_limited_start(joining, terms["priority"])
    if made:
        db.notify()
    return [{**terms, **dict(zip(("id", "generation", "created_at", "due_at"), row, strict=True))} for row in made]


def keep_patches(run_id: str, answers: dict[str, bool]) -> None:
    Run.objects.filter(pk=run_id).update(patches=answers)


def forgive_crashes(run_id: str) -> None:
    Run.objects.filter(pk=run_id).update(crashes=0)


def first_checkpoint_at(run_id: str) -> int:
    moments = Checkpoint.objects.filter(run=run_id).order_by("position").values_list("created_at", flat=True)
    return instants.from_datetime(moments[0])
