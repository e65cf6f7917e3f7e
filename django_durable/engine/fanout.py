"""ctx.map(): many children under one checkpoint.

All are created at once; those beyond `concurrency` are not yet due. Each child's end wakes the parent, which
counts it and releases the next without replaying, so the whole costs in proportion to the number of inputs.
"""

import json
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from itertools import islice
from typing import Any

from django.db.models import TextField
from django.db.models.functions import Cast

from django_durable import db, limits
from django_durable.db import signal_sql
from django_durable.definition.workflows import Workflow
from django_durable.engine import children, endings, outcomes, runs
from django_durable.engine.history import NEW, Entry
from django_durable.engine.passes import Pass
from django_durable.errors import ConfigError, PayloadError, clipped
from django_durable.models import BufferedSignal, Checkpoint, Run
from django_durable.payloads import Encoded, dumps

_REPORTS_A_PASS = 500


def run_map(current: Pass, workflow: Workflow[Any], given: Iterable[Any], concurrency: int | None) -> list[Any]:
    if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
        raise ConfigError(f"concurrency={concurrency!r} is not a count. Use 1 or more, or None for no limit.")
    if isinstance(given, str | bytes | Set | Mapping) or not isinstance(given, Iterable):
        raise ConfigError(f"ctx.map() needs its inputs in a stable order, not a {type(given).__name__}. Pass a list.")
    inputs = list(islice(given, limits.MAP_INPUTS + 1))
    if len(inputs) > limits.MAP_INPUTS:
        raise ConfigError(f"ctx.map() takes at most {limits.MAP_INPUTS:,} inputs. Give each child several.")
    texts = [workflow._encode_input(each) for each in inputs]
    entry = current.advance("map", workflow.name)
    if entry.status == NEW:
        with current.transaction() as now:
            _start(current, entry, workflow, texts, concurrency or len(texts), now)
    progress = json.loads(entry.detail or "")
    if entry.status == "waiting":
        current.stop(_waiting(progress))
    if progress["total"] != len(inputs):
        current.stop(current.mismatch(entry, f"maps {len(inputs)} inputs where there were {progress['total']}."))
    if entry.status == "completed":
        return [children.restore(current, workflow, each) for each in json.loads(entry.result or "")]
    report = progress["failure"]
    if report is None:
        raise PayloadError(json.loads(entry.error or "")["message"])
    index = int(report["run_id"].rpartition("-")[2])
    about = f", for input {index} ({clipped(texts[index], 200)}),"
    raise children.child_error(report, workflow, about, index=index, input=inputs[index])


def _start(current: Pass, entry: Entry, workflow: Workflow[Any], texts: list[Encoded], width: int, now: int) -> None:
    prefix = children.child_id(current, entry, workflow)
    token = endings.MAP_PREFIX + prefix
    for start in range(0, len(texts), 500):
        Run.objects.bulk_create(
            Run(
                id=f"{prefix}-{index}",
                workflow=workflow.name,
                version=workflow.version,
                queue=workflow.queue,
                input=text,
                generation=runs.new_generation(),
                parent_id=entry.run_id,
                parent_token=token,
                created_at=now,
                due_at=now if index < width else None,
            )
            for index, text in enumerate(texts[start : start + 500], start)
        )
    entry.detail = dumps({"prefix": prefix, "total": len(texts), "released": min(width, len(texts)), "done": 0})
    if not texts:
        current.complete(entry, "[]")
        return
    signal_sql.park(token=token, run_id=entry.run_id, position=entry.position, deadline=None)
    current.record(entry, "waiting")
    db.notify()


def collect(current: Pass) -> None:
    """Count the children that have ended. Suspends, unless the fan-out is over and the replay can go on."""
    claim = current.claim
    with current.guarded(), current.journal.fenced() as now:
        if claim.cancelling:
            return
        stored = Checkpoint.objects.filter(run=claim.run_id, position=claim.length)
        name, progress = stored.values_list("name", "detail").get()
        entry = Entry(claim.run_id, claim.length, "map", name, "waiting")
        token = endings.MAP_PREFIX + progress["prefix"]
        reports = dict(BufferedSignal.objects.filter(token=token).values_list("pk", "payload")[:_REPORTS_A_PASS])
        BufferedSignal.objects.filter(pk__in=reports).delete()
        failures = [report for report in reports.values() if report["status"] != "completed"]
        progress["done"] += len(reports) - len(failures)
        members = Run.objects.filter(parent=claim.run_id, parent_token=token)
        if failures:
            endings.cancel(members.lock_unfinished(), compensate=False)
            _fail(entry, progress, failures[0], f"Child run {failures[0]['run_id']!r} {failures[0]['status']}.")
        elif progress["done"] == progress["total"]:
            _gather(entry, progress, members)
        else:
            _release(progress, len(reports), now)
        if entry.status != "waiting":
            signal_sql.unpark(run_id=claim.run_id)
        current.journal.record(replace(entry, detail=dumps(progress)))
    if entry.status == "waiting":
        current.stop(_waiting(progress))


def _release(progress: dict[str, Any], count: int, now: int) -> None:
    indexes = range(progress["released"], min(progress["released"] + count, progress["total"]))
    if indexes:
        held = Run.objects.filter(pk__in=[f"{progress['prefix']}-{index}" for index in indexes])
        held.filter(due_at=None, ended_at=None, lease=None, cancelling=False).update(due_at=now)
        progress["released"] = indexes.stop
        db.notify()


def _gather(entry: Entry, progress: dict[str, Any], members: Any) -> None:
    results, size = ["null"] * progress["total"], 0
    for run_id, text in members.values_list("pk", Cast("result", TextField())).iterator(100):
        results[int(run_id.rpartition("-")[2])] = text or "null"
        if (size := size + len(text or "")) > limits.MAP_RESULT_BYTES:
            message = (
                f"The results of ctx.map() are over {limits.MAP_RESULT_BYTES // 2**20} MiB together. "
                "Have each child save its result and return a reference."
            )
            _fail(entry, progress, None, message)
            return
    entry.status, entry.result = "completed", f"[{','.join(results)}]"


def _fail(entry: Entry, progress: dict[str, Any], report: dict[str, Any] | None, message: str) -> None:
    progress["failure"] = report
    entry.status, entry.error = "failed", dumps({"message": message, "traceback": "", "types": []})


def _waiting(progress: dict[str, Any]) -> outcomes.Outcome:
    return outcomes.suspended(f"waits for its children, {progress['done']} of {progress['total']} done", None)
