"""The children of one ctx.map(). The caller holds their parent's row.

All are created at once; those beyond the map's width are held. Each child's end wakes the parent, which counts it
and releases the next without replaying, so the whole costs in proportion to the number of inputs.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet, TextField
from django.db.models.functions import Cast

from django_durable import limits
from django_durable.definition.definitions import Definition
from django_durable.definition.limit import Line
from django_durable.models import BufferedSignal, Checkpoint, Run
from django_durable.names import MAP_PREFIX
from django_durable.payloads import dumps
from django_durable.store import endings, runs, waiters
from django_durable.store.claims import Snapshot

_BATCH = 500
_BATCH_BYTES = 8 * 2**20


@dataclass
class Fanout:
    """The columns of its checkpoint."""

    name: str
    # "prefix", "total", "released", "done", "collects" if failures do not end it, and at the end perhaps "failure".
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
    inputs: Sequence[tuple[str, Line | None]],
    width: int,
    collects: bool,
) -> Fanout:
    token, total = MAP_PREFIX + prefix, len(inputs)
    counts = {"total": total, "released": min(width, total), "done": 0}
    fanout = Fanout(workflow.name, {"prefix": prefix, **counts, "collects": collects})
    if not inputs:
        fanout.status, fanout.result = "completed", "[]"
        return fanout
    children = [
        runs.NewRun(f"{prefix}-{index}", text, index >= width, line) for index, (text, line) in enumerate(inputs)
    ]
    size = min(_BATCH, _BATCH_BYTES // max(len(text) for text, _ in inputs))
    for first in range(0, total, size):
        runs.create_children(run, token, workflow, children[first : first + size])
    # Its reports are collected, and never delivered.
    waiters.park(run.run_id, position, [token], None, in_branch=True)
    return fanout


def collect(run_id: str, position: int, now: int) -> Fanout:
    """Count the children that have ended, and release as many, or end the fan-out."""
    fanout = Fanout(*Checkpoint.objects.filter(run=run_id, position=position).values_list("name", "detail").get())
    progress, token = fanout.progress, MAP_PREFIX + fanout.progress["prefix"]
    reports = dict(BufferedSignal.objects.filter(token=token).values_list("pk", "payload")[:_BATCH])
    BufferedSignal.objects.filter(pk__in=reports).delete()
    failures = [report for report in reports.values() if report["status"] != "completed"]
    progress["done"] += len(reports)
    members = Run.objects.filter(parent=run_id, parent_token=token)
    if failures and not progress.get("collects"):
        endings.cancel_families(members.lock_unfinished(), compensate=False)
        fanout.fail(failures[0], f"Child run {failures[0]['run_id']!r} {failures[0]['status']}.")
    elif progress["done"] == progress["total"]:
        _gather(fanout, members)
    elif indexes := range(progress["released"], min(progress["released"] + len(reports), progress["total"])):
        runs.release([f"{progress['prefix']}-{index}" for index in indexes], now)
        progress["released"] = indexes.stop
    if fanout.status != "waiting":
        waiters.unpark(run_id, position)
    return fanout


def abandon(run_id: str, progress: str | None) -> None:
    """Cancel the children that have not ended."""
    token = MAP_PREFIX + json.loads(progress or "")["prefix"]
    endings.cancel_families(Run.objects.filter(parent=run_id, parent_token=token).lock_unfinished(), compensate=False)


def _gather(fanout: Fanout, members: QuerySet[Run]) -> None:
    """If it collects failures, each child has a pair: null or the report of its failure, and its result."""
    results, size = ["null"] * fanout.progress["total"], 0
    rows = members.values_list("pk", "status", "error", Cast("result", TextField()))
    for run_id, status, error, result in rows.iterator(100):
        text = result or "null"
        if fanout.progress.get("collects"):
            text = f"[{'null' if status == 'completed' else endings.report_of(run_id, status, error)},{text}]"
        results[int(run_id.rpartition("-")[2])] = text
        if (size := size + len(text)) > limits.MAP_RESULT_BYTES:
            message = (
                f"The results of ctx.map() are over {limits.MAP_RESULT_BYTES // 2**20} MiB together. "
                "Have each child save its result and return a reference."
            )
            fanout.fail(None, message)
            return
    fanout.status, fanout.result = "completed", f"[{','.join(results)}]"
