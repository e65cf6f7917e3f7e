"""Builds the parts of `stats()` as JSON. Each part reads a bounded number of runs, unless `exact` is asked for."""

import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django_durable import bounds, instants, tenancy, tenant_names
from django_durable.db import columns, encryption, files
from django_durable.features.monitoring import counting, due, failure_groups, hourly_counts, statements
from django_durable.features.monitoring.counting import NO_LIMIT, Counted
from django_durable.features.monitoring.due import Lane
from django_durable.features.monitoring.failure_groups import FailureGroup
from django_durable.features.monitoring.models import HourlyCount
from django_durable.features.monitoring.statements import HOUR
from django_durable.features.monitoring.variants import variants_of
from django_durable.features.pauses.models import Pause
from django_durable.runs.run_model import ENDED, Run
from django_durable.worker.models import Worker, missing_requirement

Document = dict[str, Any]
# How many suspended runs are looked at to find out whether a key is missing.
_INPUTS_SAMPLED = 20


def seconds_since(moment: int | datetime, now: int) -> float:
    instant = moment if isinstance(moment, int) else instants.from_datetime(moment)
    return round(max(now - instant, 0) / instants.SECOND, 3)


def run_counts(*, exact: bool) -> dict[str, Counted]:
    """Count the runs of each status."""
    if exact or counting.is_for_some_tenants():
        found = dict(statements.statuses())
        return {status: Counted(found.get(status, 0), True) for status in Run.Status.values}
    return {status: counting.count(Run.objects.filter(status=status), "created_at") for status in Run.Status.values}


def worker(row: Worker, now: int) -> Document:
    """Describe a listed worker. A caller that sees only some tenants is told only of their runs."""
    running = row.running
    busy = row.busy
    passes = row.passes
    if counting.is_for_some_tenants():
        in_scope = set(Run.objects.filter(pk__in=[each["id"] for each in running]).values_list("pk", flat=True))
        running = [each for each in running if each["id"] in in_scope]
        busy = sum(each.get("slots", 1) for each in running)
        passes = len(running)
    return {
        **{name: getattr(row, name) for name in ("id", "host", "pid", "queues", "concurrency", "stopping")},
        "busy": busy,
        "passes": passes,
        "running": [{key: each[key] for key in ("id", "workflow", "steps")} for each in running],
        "late": row.is_late(now),
        "up_seconds": seconds_since(row.started_at, now),
        "last_beat_seconds": seconds_since(row.beat_at, now),
    }


def missing_keys() -> list[str]:
    """Return the ids of the encryption keys that the oldest suspended runs need, and that the settings lack."""
    needed = set()
    for (raw,) in statements.oldest_inputs(limit=_INPUTS_SAMPLED):
        if raw and raw.startswith(columns.ENCRYPTED):
            needed.add(raw.removeprefix(columns.ENCRYPTED)[: encryption.KEY_ID_LENGTH])
        elif raw and raw.startswith(files.PREFIX):
            needed.add(raw[-encryption.KEY_ID_LENGTH :])
    known = encryption.keys()
    return sorted(needed - {encryption.NO_KEY, *(each.id for each in known)})


def pause(row: Pause, lanes: Sequence[Lane], now: int) -> Document:
    """Describe a pause, with the runs that would be due without it."""
    return {
        "id": row.pk,
        "kind": row.kind,
        "name": row.name,
        "by": row.paused_by,
        "reason": str(row.reason),
        "paused_seconds": seconds_since(row.paused_at, now),
        **_backlog([each for each in lanes if row.covers(each)], now),
    }


def _backlog(lanes: Sequence[Lane], now: int) -> Document:
    """Describe the due runs of several lanes together."""
    return {
        "due": sum(each.due for each in lanes),
        "oldest_due_seconds": max((seconds_since(each.oldest_due_at, now) for each in lanes), default=None),
        "exact": all(each.exact for each in lanes),
    }


def queues(backlog: due.Backlog, workers: Sequence[Worker], known: set[str], now: int) -> list[Document]:
    """Describe each queue that has due runs, is named by a worker, or is `known`."""
    lanes = backlog.lanes
    names = known | {each.queue for each in lanes} | {name for each in workers for name in each.queues}
    found = [
        {
            "name": name,
            **_backlog([each for each in lanes if each.queue == name], now),
            "workers": sum(each.serves(name) for each in workers),
        }
        for name in sorted(names)
    ]
    inexact = [each for each in found if not each["exact"]]
    for each in inexact:
        if len(inexact) > 1:
            each["due"] = counting.estimate(backlog.rows.filter(queue=each["name"]), least=each["due"])
        else:
            # Every other queue was counted exactly, so this one has the rest of the total.
            in_others = sum(other["due"] for other in found if other["exact"])
            each["due"] = max(each["due"], backlog.total.number - in_others)
    return found


def unserved(lanes: Sequence[Lane], workers: Sequence[Worker], now: int) -> list[Document]:
    """Describe the due runs that no live worker can take, and what the workers lack."""
    grouped = defaultdict(list)
    for each in lanes:
        lack = missing_requirement(workers, each)
        if lack:
            grouped[each.queue, each.workflow, each.version, lack].append(each)
    return [
        {**dict(zip(("queue", "workflow", "version", "lacks"), key, strict=True)), **_backlog(members, now)}
        for key, members in grouped.items()
    ]


def endings(now: int, *, exact: bool) -> list[Document]:
    """Count the runs that ended in each of the last 24 hours, by status.

    The result adds the runs that have ended since the workers last counted to the stored hourly counts.
    """
    first = hourly_counts.first_hour(now)
    hours = {hour: dict.fromkeys(ENDED, 0) for hour in range(first, first + hourly_counts.HOURS)}
    since = first * HOUR - 1
    # The stored counts are of all tenants together.
    sees_all = not counting.is_for_some_tenants()
    stored = HourlyCount.objects.filter(hour__range=(first, now // HOUR)) if sees_all else HourlyCount.objects.none()
    for hour, until, *counts in stored.values_list("hour", "counted_until", *ENDED):
        hours[hour] = dict(zip(ENDED, counts, strict=True))
        since = max(since, until)
    limit = bounds.CHARTED if sees_all and not exact else NO_LIMIT
    rows = statements.endings(since=since, until=now, limit=limit + 1)
    for hour, status, count in rows:
        hours[hour][status] += count
    hit_limit = sum(row[2] for row in rows) > limit
    incomplete_hours = range((since + 1) // HOUR, min(row[0] for row in rows) + 1) if hit_limit else range(0)
    return [
        {"hour": instants.to_utc(hour * HOUR).isoformat(), **counts, "exact": hour not in incomplete_hours}
        for hour, counts in hours.items()
    ]


def busy_limits(*, exact: bool) -> tuple[list[Document], bool]:
    """Return the limit keys that have waiting tickets, the longest queue first, and whether all keys were read."""
    max_queues = NO_LIMIT if exact else bounds.LIMIT_QUEUES_READ
    limit = NO_LIMIT if exact else bounds.COUNTED_IN_LIMIT_QUEUE
    rows = statements.limit_queues(queues=max_queues + 1, limit=limit + 1)
    found: list[Document] = [
        {
            "id": str(line),
            **dict(zip(("name", "key", "concurrency"), json.loads(config), strict=True)),
            "in_use": in_use,
            "waiting": min(waiting, limit),
            "exact": waiting <= limit,
        }
        for line, config, in_use, waiting in rows[:max_queues]
        if config
    ]
    visible = tenancy.scope().visible
    if visible is not None:
        # The queue of a shared limit has other tenants' runs, and its key may be one of theirs.
        prefixes = tuple(map(tenant_names.prefix_of, visible))
        found = [each for each in found if str(each["key"]).startswith(prefixes)]
    return sorted(found, key=lambda each: (-each["waiting"], each["name"], each["key"])), len(rows) <= max_queues


def failures(groups: Sequence[FailureGroup], now: int) -> list[Document]:
    """Describe groups of failures, each with its newest run as the example."""
    origins = failure_groups.origins([each.example.run_id for each in groups])
    return [
        {
            **group.key._asdict(),
            **origins[group.example.run_id]._asdict(),
            "error": group.example.message,
            "count": group.count,
            "exact": group.exact,
            "run_id": group.example.run_id,
            "last_failed_seconds": seconds_since(group.last_ended_at, now) if group.last_ended_at else None,
            "read": group.messages.total(),
            "variants": [
                {"error": each.error, "count": each.runs}
                for each in variants_of(group.messages)[: bounds.SHOWN_VARIANTS]
            ],
            "undone": group.undone,
            "tenants": dict(group.tenants.most_common()),
        }
        for group in groups
    ]
