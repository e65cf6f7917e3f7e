"""The children of one `ctx.map()`. The caller holds their parent's row.

All the children are created at once. Those beyond the map's width, which is its `concurrency`, are held: they are not
due yet. Each child's end wakes the parent, which counts the child and releases the next without a replay. So the cost
of a map is proportional to the number of inputs.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet

from django_durable import bounds
from django_durable.db.fields import stored_text
from django_durable.definition.definitions import Definition
from django_durable.definition.limit import LimitQueue
from django_durable.features.children import cancelling, store
from django_durable.features.children.tokens import MAP_PREFIX
from django_durable.payloads import dumps, stored
from django_durable.runs.batches import batches
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.leases import Snapshot
from django_durable.runs.run_model import Run, RunQuerySet
from django_durable.runs.store import NewRun
from django_durable.runs.undo import Undo
from django_durable.signals import waiters
from django_durable.signals.models import BufferedSignal, SignalWaiter

_BATCH = 500
_BATCH_BYTES = 8 * 2**20


@dataclass
class MapState:
    """The columns of a map's checkpoint."""

    name: str
    # The checkpoint's detail. "prefix" begins each child's id. "total", "width", "released" and "done" count children.
    # "collects" is true if a child's failure does not end the map. A failed map also has "failure".
    progress: dict[str, Any]
    status: str = "waiting"
    result: str | None = None
    error: str | None = None

    @property
    def note(self) -> str:
        return f"waits for its children, {self.progress['done']} of {self.progress['total']} done"

    def fail(self, report: dict[str, Any] | None, message: str) -> None:
        """Mark the map as failed. `report` is that of the child that caused the failure, if one did."""
        self.progress["failure"] = report
        self.status = "failed"
        self.error = dumps({"message": message, "traceback": "", "types": []})


def start(
    run: Snapshot,
    position: int,
    workflow: Definition,
    prefix: str,
    inputs: Sequence[tuple[str, LimitQueue | None]],
    concurrency: int,
    return_exceptions: bool,
) -> MapState:
    """Create the children, make the parent wait for their reports, and return the map's first state."""
    token = MAP_PREFIX + prefix
    total = len(inputs)
    counts = {"total": total, "width": concurrency, "released": min(concurrency, total), "done": 0}
    state = MapState(workflow.name, {"prefix": prefix, **counts, "collects": return_exceptions})
    if not inputs:
        state.status = "completed"
        state.result = "[]"
        return state
    children = [
        NewRun(f"{prefix}-{index}", text, held=index >= concurrency, limit_queue=queue)
        for index, (text, queue) in enumerate(inputs)
    ]
    size = min(_BATCH, _BATCH_BYTES // max(len(text) for text, _ in inputs)) or 1
    for batch in batches(children, size):
        store.create_children(run, token, workflow, batch)
    # `collect` reads the children's reports from the buffer. `in_branch` keeps them from being delivered directly.
    waiters.park(run.run_id, position, [token], None, in_branch=True)
    return state


def collect(run_id: str, position: int, now: int) -> MapState:
    """Count the children that have ended and release as many held ones, or end the map. Return its new state."""
    state = MapState(*Checkpoint.unscoped.filter(run=run_id, position=position).values_list("name", "detail").get())
    progress = state.progress
    token = MAP_PREFIX + state.progress["prefix"]
    reports = dict(BufferedSignal.unscoped.filter(token=token).values_list("pk", "payload")[:_BATCH])
    BufferedSignal.unscoped.filter(pk__in=reports).delete()
    failures = [report for report in reports.values() if report["status"] != "completed"]
    store.mark_passed_on([report["run_id"] for report in failures])
    progress["width"] = _width(progress)
    progress["done"] += len(reports)
    members = children_of(run_id, progress)
    if failures and not progress.get("collects"):
        cancelling.cancel_map(run_id, progress, Undo.REGISTERED)
        state.fail(failures[0], f"Child run {failures[0]['run_id']!r} {failures[0]['status']}.")
    elif progress["done"] == progress["total"]:
        _complete(state, members)
    else:
        _release(progress, [report["run_id"] for report in reports.values()], now)
    if state.status != "waiting":
        waiters.unpark(run_id, position)
    return state


def _release(progress: dict[str, Any], ended_ids: Sequence[str], now: int) -> None:
    """Release held children until as many are under way as the map's concurrency allows.

    A child that was cancelled while it was held frees no place. Such children are listed in "ended_early".
    """
    released = progress["released"]
    early = set(progress.pop("ended_early", ()))
    early.update(index for index in map(index_of, ended_ids) if index >= released)
    under_way = released - (progress["done"] - len(early))
    run_ids = []
    while released < progress["total"] and under_way < progress["width"]:
        if released in early:
            early.remove(released)
        else:
            run_ids.append(f"{progress['prefix']}-{released}")
            under_way += 1
        released += 1
    if run_ids:
        store.release(run_ids, now)
    progress["released"] = released
    if early:
        progress["ended_early"] = sorted(early)


def index_of(run_id: str) -> int:
    """Return the index of the input that a map's child was started with."""
    return int(run_id.rpartition("-")[2])


def abandon(run_id: str, progress: str | None) -> None:
    """Cancel the children that have not ended."""
    cancelling.cancel_map(run_id, json.loads(progress or ""), Undo.REGISTERED)


def children_of(run_id: str, progress: dict[str, Any]) -> RunQuerySet:
    """Return the children of the map that has this progress."""
    return Run.unscoped.filter(parent=run_id, parent_token=MAP_PREFIX + progress["prefix"])


def _width(progress: dict[str, Any]) -> int:
    """Return the map's width, and add it to `progress` if it is missing.

    Format 1 stored no width, but kept "released" that far ahead of "done".
    """
    return int(progress.setdefault("width", max(progress["released"] - progress["done"], 1)))


def reopen(checkpoint: Checkpoint) -> None:
    """Make an ended map wait again, for the children that a repair has just made due.

    The caller holds all the children's rows too.
    """
    run_id = checkpoint.run_id
    progress = checkpoint.detail
    members = children_of(run_id, progress)
    token = MAP_PREFIX + progress["prefix"]
    total = progress["total"]
    width = _width(progress)
    done = members.count() - members.unfinished().count()
    released = max(progress["released"], min(done + width, total))
    for held in batches([f"{progress['prefix']}-{index}" for index in range(released, total)]):
        Run.unscoped.filter(pk__in=held, status="pending").update(due_at=None)
    BufferedSignal.unscoped.filter(token=token).delete()
    if done == total:
        # Only a report makes the map check its children, so have the first child report again.
        done -= 1
        store.tell_parent(f"{progress['prefix']}-0")
    progress.pop("failure", None)
    progress.pop("ended_early", None)
    detail = {**progress, "done": done, "released": released}
    seen = None if checkpoint.seen is None else 0
    Checkpoint.unscoped.filter(pk=checkpoint.pk).update(
        status="waiting", detail=detail, error=None, seen=seen, ended_at=None
    )
    waiters.park(run_id, checkpoint.position, [token], None, in_branch=True)


def uncount(child: Run) -> None:
    """Take an ended child out of its map's count before the child is reopened, so that it is not counted twice.

    This applies only while the map waits. A report that is still buffered is deleted instead.
    """
    is_ended_map_child = child.has_ended and child.parent_id and (child.parent_token or "").startswith(MAP_PREFIX)
    if not is_ended_map_child:
        return
    for waiter in SignalWaiter.unscoped.filter(token=child.parent_token, run=child.parent_id):
        reports = BufferedSignal.unscoped.filter(token=waiter.token)
        uncounted = [each.pk for each in reports if each.payload["run_id"] == child.pk]
        deleted, _ = reports.filter(pk__in=uncounted).delete()
        if not deleted:
            row = Checkpoint.unscoped.filter(run=waiter.run_id, position=waiter.position)
            progress = row.values_list("detail", flat=True).get()
            if index_of(child.pk) in progress.get("ended_early", ()):
                progress["ended_early"].remove(index_of(child.pk))
            row.update(detail={**progress, "width": _width(progress), "done": progress["done"] - 1})


def _complete(state: MapState, members: QuerySet[Run]) -> None:
    """Complete the map with its children's results in input order, or fail it if they are too large together.

    If the map collects failures, each child has a pair: the report of its failure or null, and its result.
    """
    results = ["null"] * state.progress["total"]
    size = 0
    rows = members.values_list("pk", "status", "error", "failure_cause", stored_text("result"))
    for run_id, status, error, cause, result in rows.iterator(100):
        text = result or "null"
        if state.progress.get("collects"):
            report = "null" if status == "completed" else store.report_of(run_id, status, error, cause)
            text = stored.join([report, text])
        results[index_of(run_id)] = text
        size += len(text)
        if size > bounds.MAP_RESULT_BYTES:
            message = (
                f"The results of ctx.map() are over {bounds.MAP_RESULT_BYTES // 2**20} MiB together. "
                "Have each child save its result and return a reference."
            )
            state.fail(None, message)
            return
    state.status = "completed"
    state.result = stored.join(results)


def outcomes_in(progress: dict[str, Any], text: str) -> Iterator[tuple[dict[str, Any] | None, str]]:
    """Read what `_complete` stored. Yield for each child the report of its failure or None, and its stored result."""
    for member in stored.split(text):
        report, result = stored.split(member) if progress.get("collects") else ("null", member)
        yield stored.loads(report), result
