"""Runs in words, for `manage.py durable list` and `show`."""

from collections.abc import Mapping, Sequence
from typing import Any

from django_durable import instants
from django_durable.client.documents import checkpoint_document
from django_durable.errors import clipped, first_line
from django_durable.management.terminal import brief, length_of, relative, table, when
from django_durable.models import Checkpoint, Run
from django_durable.models.checkpoint import OPEN
from django_durable.models.run import OVERDUE
from django_durable.names import ENGINE_PREFIX

_AWAITED = {
    "update": "update {!r}",
    "any": "any of {}",
    "callback": "a callback",
    "decision": "a decision on {!r}",
    "join": "child {!r}",
    "map": "children of {!r}",
}


def run_table(runs: Sequence[Run], open_checkpoints: Mapping[str, Checkpoint], now: int) -> list[str]:
    return table(
        [
            {
                "id": run.id,
                "workflow": run.workflow if run.version == 1 else f"{run.workflow} v{run.version}",
                "status": run.status,
                "started": relative(run.created_at, now),
                "detail": clipped(_situation(run, open_checkpoints.get(run.id), now), 160),
            }
            for run in runs
        ]
    )


def run_page(run: Run, checkpoints: Sequence[Checkpoint], events: Mapping[str, Any], now: int) -> list[str]:
    current = next((each for each in checkpoints if each.status in OPEN), None)
    situation = "" if run.error or run.has_ended else _situation(run, current, now)
    facts = {
        "Run": run.id,
        "Workflow": f"{run.workflow}, version {run.version}, queue {run.queue}",
        "Status": f"{run.status}, {situation}" if situation else run.status,
        "Subject": run.subject_type and f"{run.subject_type} {run.subject_id}",
        "Parent": run.parent_id,
        "Started": when(run.created_at, now),
        "Ended": when(run.ended_at, now),
        "Next try": when(run.due_at, now) if run.status == "blocked" else "",
        "Input": brief(run.input),
        "Result": brief(run.result),
        "Events": brief(events or None),
    }
    return [
        *(f"{label + ':':10}{value}" for label, value in facts.items() if value),
        "",
        *(table([_row(each, now) for each in checkpoints]) or ["No checkpoints."]),
        *(["", *run.error.split("\n")] if run.error else []),
    ]


def _situation(run: Run, current: Checkpoint | None, now: int) -> str:
    if run.error:
        return first_line(run.error)
    if run.ended_at:
        return f"ended {relative(run.ended_at, now)}"
    if run.due_at and (late := now - instants.from_datetime(run.due_at)) >= instants.span(OVERDUE):
        return f"overdue by {length_of(late)}: is a worker running?"
    return _activity(current, now) if current and run.status == "suspended" else ""


def _activity(checkpoint: Checkpoint, now: int) -> str:
    moment = when(checkpoint.wake_at, now)
    if checkpoint.status == "sleeping":
        return f"sleeps until {moment}"
    if checkpoint.status == "retrying":
        return f"tries {checkpoint.name!r} again at {moment}"
    if checkpoint.kind in ("step", "undo"):
        return f"waits for a cluster to run {checkpoint.name!r}"
    # A builder's wait has a name of its own, and it is the token that an operator must send to.
    tokens = [each for each in (checkpoint.detail or {}).get("tokens", ()) if not each.startswith(ENGINE_PREFIX)]
    name = tokens[0] if checkpoint.kind == "signal" and tokens else checkpoint.name
    words = f"waits for {_AWAITED.get(checkpoint.kind, 'signal {!r}').format(name)}"
    words += f" until {moment}" if moment else ""
    return f"replaced by run {checkpoint.replaced_by!r}; {words}" if checkpoint.replaced_by else words


def _row(checkpoint: Checkpoint, now: int) -> dict[str, object]:
    document = checkpoint_document(checkpoint)
    failure = first_line(document["error"] or "") if checkpoint.status in ("failed", "retrying") else ""
    began, ended = instants.from_datetime(checkpoint.created_at), checkpoint.ended_at
    if checkpoint.status in OPEN:
        detail = failure or _activity(checkpoint, now)
    else:
        detail = failure or brief(document["result"], 80)
    return {
        "#": checkpoint.position,
        "kind": checkpoint.kind,
        "name": clipped(checkpoint.name, 60),
        "status": checkpoint.status,
        "attempts": checkpoint.attempts if checkpoint.attempts > 1 else "",
        "began": instants.in_words(began),
        "took": ended and length_of(instants.from_datetime(ended) - began),
        "detail": detail,
    }
