"""The children of one ctx.map(). The caller holds their parent's row.

All are created at once; those beyond the map's width are held. Each child's end wakes the parent, which counts it
and releases the next without replaying, so the whole costs in proportion to the number of inputs.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet, TextField
from django.db.models.functions import Cast

from django_durable import bounds
from django_durable.definition.definitions import Definition
from django_durable.definition.limit import LimitQueue
from django_durable.features.children import store
from django_durable.features.children.tokens import MAP_PREFIX
from django_durable.payloads import dumps, stored
from django_durable.runs.batches import batches
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.leases import Snapshot
from django_durable.runs.run_model import Run, RunQuerySet
from django_durable.runs.store import NewRun
from django_durable.signals import waiters
from django_durable.signals.models import BufferedSignal, SignalWaiter

_BATCH = 500
_BATCH_BYTES = 8 * 2**20


@dataclass
class MapState:
    """The columns of its checkpoint."""

    name: str
    # "prefix", "total", "width", "released", "done", "collects" if failures do not end it, and perhaps "failure".
    progress: dict[str, Any]
    status: str = "waiting"
    result: str | None = None
    error: str | None = None

    @property
    def note(self) -> str:
        return f"waits for its children, {self.progress['done']} of {self.progress['total']} done"

    def fail(self, report: dict[str, Any] | None, message: str) -> None:
        self.progress["failure"] = report
        self.status, self.error = "failed", dumps({"message": message, "traceback": "", "types": []})


def start(
    run: Snapshot,
    position: int,
    workflow: Definition,
    prefix: str,
    inputs: Sequence[tuple[str, LimitQueue | None]],
    width: int,
    collects: bool,
) -> MapState:
    token, total = MAP_PREFIX + prefix, len(inputs)
    counts = {"total": total, "width": width, "released": min(width, total), "done": 0}
    fanout = MapState(workflow.name, {"prefix": prefix, **counts, "collects": collects})
    if not inputs:
        fanout.status, fanout.result = "completed", "[]"
        return fanout
    children = [NewRun(f"{prefix}-{index}", text, index >= width, line) for index, (text, line) in enumerate(inputs)]
    size = min(_BATCH, _BATCH_BYTES // max(len(text) for text, _ in inputs))
    for batch in batches(children, size):
        store.create_children(run, token, workflow, batch)
    # Its reports are collected, and never delivered.
    waiters.park(run.run_id, position, [token], None, in_branch=True)
    return fanout


def collect(run_id: str, position: int, now: int) -> MapState:
    """Count the children that have ended, and release as many, or end the fan-out."""
    fanout = MapState(*Checkpoint.objects.filter(run=run_id, position=position).values_list("name", "detail").get())
    progress, token = fanout.progress, MAP_PREFIX + fanout.progress["prefix"]
    reports = dict(BufferedSignal.objects.filter(token=token).values_list("pk", "payload")[:_BATCH])
    BufferedSignal.objects.filter(pk__in=reports).delete()
    failures = [report for report in reports.values() if report["status"] != "completed"]
    store.mark_passed_on([report["run_id"] for report in failures])
    width = _width(progress)
    progress["done"] += len(reports)
    members = members_of(run_id, progress)
    if failures and not progress.get("collects"):
        store.cancel_families(members.lock_unfinished(), compensate=False)
        fanout.fail(failures[0], f"Child run {failures[0]['run_id']!r} {failures[0]['status']}.")
    elif progress["done"] == progress["total"]:
        _gather(fanout, members)
    elif indexes := range(progress["released"], min(progress["done"] + width, progress["total"])):
        store.release([f"{progress['prefix']}-{index}" for index in indexes], now)
        progress["released"] = indexes.stop
    if fanout.status != "waiting":
        waiters.unpark(run_id, position)
    return fanout


def abandon(run_id: str, progress: str | None) -> None:
    """Cancel the children that have not ended."""
    store.cancel_families(members_of(run_id, json.loads(progress or "")).lock_unfinished(), compensate=False)


def members_of(run_id: str, progress: dict[str, Any]) -> RunQuerySet:
    return Run.objects.filter(parent=run_id, parent_token=MAP_PREFIX + progress["prefix"])


def _width(progress: dict[str, Any]) -> int:
    """Format 1 stored no width, but kept that many children ahead of those it has counted."""
    return int(progress.setdefault("width", max(progress["released"] - progress["done"], 1)))


def reopen(checkpoint: Checkpoint) -> None:
    """Wait again, for the children that have just been made due. The caller holds all of their rows too."""
    run_id, progress = checkpoint.run_id, checkpoint.detail
    members, token, total = members_of(run_id, progress), MAP_PREFIX + progress["prefix"], progress["total"]
    width, done = _width(progress), members.count() - members.unfinished().count()
    released = max(progress["released"], min(done + width, total))
    for held in batches([f"{progress['prefix']}-{index}" for index in range(released, total)]):
        Run.objects.filter(pk__in=held, status="pending").update(due_at=None)
    BufferedSignal.objects.filter(token=token).delete()
    if done == total:
        # Only a report makes it look at its children.
        done -= 1
        store.tell_parent(f"{progress['prefix']}-0")
    progress.pop("failure", None)
    detail = {**progress, "done": done, "released": released}
    seen = None if checkpoint.seen is None else 0
    Checkpoint.objects.filter(pk=checkpoint.pk).update(
        status="waiting", detail=detail, error=None, seen=seen, ended_at=None
    )
    waiters.park(run_id, checkpoint.position, [token], None, in_branch=True)


def uncount(child: Run) -> None:
    """An ended child is to go on. If its map still waits, it must not count the child twice."""
    if not (child.has_ended and child.parent_id and (child.parent_token or "").startswith(MAP_PREFIX)):
        return
    for waiter in SignalWaiter.objects.filter(token=child.parent_token, run=child.parent_id):
        reports = BufferedSignal.objects.filter(token=waiter.token)
        if not reports.filter(pk__in=[each.pk for each in reports if each.payload["run_id"] == child.pk]).delete()[0]:
            row = Checkpoint.objects.filter(run=waiter.run_id, position=waiter.position)
            progress = row.values_list("detail", flat=True).get()
            row.update(detail={**progress, "width": _width(progress), "done": progress["done"] - 1})


def _gather(fanout: MapState, members: QuerySet[Run]) -> None:
    """If it collects failures, each child has a pair: null or the report of its failure, and its result."""
    results, size = ["null"] * fanout.progress["total"], 0
    rows = members.values_list("pk", "status", "error", Cast("result", TextField()))
    for run_id, status, error, result in rows.iterator(100):
        text = result or "null"
        if fanout.progress.get("collects"):
            text = stored.join(["null" if status == "completed" else store.report_of(run_id, status, error), text])
        results[int(run_id.rpartition("-")[2])] = text
        if (size := size + len(text)) > bounds.MAP_RESULT_BYTES:
            message = (
                f"The results of ctx.map() are over {bounds.MAP_RESULT_BYTES // 2**20} MiB together. "
                "Have each child save its result and return a reference."
            )
            fanout.fail(None, message)
            return
    fanout.status, fanout.result = "completed", stored.join(results)


def outcomes_in(progress: dict[str, Any], text: str) -> Iterator[tuple[dict[str, Any] | None, str]]:
    """Read what `_gather` stored: for each child, the report of its failure or None, and its stored result."""
    for member in stored.split(text):
        report, result = stored.split(member) if progress.get("collects") else ("null", member)
        yield stored.loads(report), result
