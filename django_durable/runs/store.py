"""Creating runs, and the small changes that a pass makes to its own."""

import itertools
import secrets
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from django_durable import db, hooks, instants, tenancy
from django_durable.db import clock
from django_durable.db.dialects import to_json
from django_durable.definition.deadline import NO_DEADLINE, Deadline
from django_durable.definition.definitions import Definition
from django_durable.definition.limit import LimitQueue
from django_durable.durations import NO_DELAY, Delay
from django_durable.runs import run_sql, subject_model, subjects
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.hooks import RunHooks
from django_durable.runs.run_model import FORMAT, Run

# A parent run's id, and the token on which it waits for its child.
ParentLink = tuple[str, str] | tuple[None, None]
# The columns that runs which are created together have in common.
SharedColumns = dict[str, Any]
_NO_SUBJECT = subjects.columns_for(None)
_kit_serials = itertools.count()


class NewRun(NamedTuple):
    """The values that differ between runs that are created together."""

    run_id: str
    input: str
    # The run is inserted with no due time, so it does not start until something makes it due.
    held: bool = False
    # The queue of the workflow's limit. If this is not given, the run joins that queue in its first pass.
    limit_queue: LimitQueue | None = None


def new_generation() -> str:
    """Return a unique generation.

    Under the test kit, it sorts after the earlier ones. The frozen clock cannot tell which run was started first.
    """
    if clock.override:
        return f"{next(_kit_serials):010d}{secrets.token_hex(7)}"
    return secrets.token_hex(12)


def shared_columns(
    workflow: Definition,
    *,
    subject: Mapping[str, Any] = _NO_SUBJECT,
    parent: ParentLink = (None, None),
    queue: str | None = None,
    priority: int | None = None,
    captured: str | None = None,
    tenant: str | None = None,
    labels_json: str | None = None,
    format: int = FORMAT,
    deadline: Deadline | None = None,
) -> SharedColumns:
    """Return the column values for new runs of a workflow.

    `parent` is the parent's id and the token on which it waits. `subject` is from `subjects.columns_for`.
    """
    return {
        "workflow": workflow.name,
        "version": workflow.version,
        "queue": queue or workflow.queue,
        "keeps_queue": queue is not None,
        "priority": workflow.priority if priority is None else priority,
        "format": format,
        **subject,
        "parent_id": parent[0],
        "parent_token": parent[1],
        "captured": captured,
        "tenant": tenant,
        "began_with_tenancy": tenancy.get() and True,
        "labels_json": labels_json,
        **(deadline or workflow.deadline)._asdict(),
    }


def create(workflow: Definition, runs: Sequence[NewRun], **options: Any) -> list[dict[str, Any]]:
    """Insert runs of a workflow, as `insert` does. `options` are those of `shared_columns`."""
    return insert(shared_columns(workflow, **options), runs)


def insert(shared: SharedColumns, runs: Sequence[NewRun], delay: Delay = NO_DELAY) -> list[dict[str, Any]]:
    """Insert each run whose id is not taken, notify the workers, and return the inserted runs' columns."""
    # A start that an earlier release stored with a signal has no deadline.
    shared = {**NO_DEADLINE._asdict(), **shared}
    # A held or delayed run does not join its limit queue yet, since it would hold up the runs behind it.
    limit_queues = {
        run.run_id: run.limit_queue for run in runs if run.limit_queue and not run.held and delay == NO_DELAY
    }
    rows = [
        {
            "run_id": run_id,
            "input": input,
            "held": held or run_id in limit_queues,
            "starts_later": held,
            "generation": new_generation(),
        }
        for run_id, input, held, _ in runs
    ]
    other_subjects = shared.pop("other_subjects", None)
    labels = shared["labels_json"]
    with db.transaction(savepoint=False) if limit_queues or labels or other_subjects else nullcontext():
        inserted = run_sql.insert(rows=to_json(rows), delay=delay.span, not_before=delay.moment, **shared)
        joining = (
            {run_id: limit_queues[run_id] for run_id, *_ in inserted if run_id in limit_queues}
            if limit_queues
            else None
        )
        if joining:
            for each in hooks.of(RunHooks):
                each.on_limited_start(joining, shared["priority"])
        for run_id, *_ in inserted if other_subjects else ():
            subject_model.link(subjects.others_in(other_subjects), run_id=run_id)
        if labels:
            for each in hooks.of(RunHooks):
                each.on_labelled_start([run_id for run_id, *_ in inserted], labels)
    if inserted:
        db.notify()
    returned = ("id", "generation", "created_at", "due_at", "deadline_at")
    return [{**shared, **dict(zip(returned, row, strict=True))} for row in inserted]


def save_patches(run_id: str, answers: dict[str, bool]) -> None:
    """Store the run's answer for each patch."""
    Run.unscoped.filter(pk=run_id).update(patches=answers)


def reset_crashes(run_id: str) -> None:
    """Reset the run's count of crashes."""
    Run.unscoped.filter(pk=run_id).update(crashes=0)


def first_checkpoint_at(run_id: str) -> int:
    """Return when the run's first checkpoint was created. The run must have one."""
    moments = Checkpoint.unscoped.filter(run=run_id).order_by("position").values_list("created_at", flat=True)
    return instants.from_datetime(moments[0])
