"""The parts of `stats()`, as JSON. None reads more than a bounded number of runs unless it is to be `exact`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django_durable import bounds, instants
from django_durable.features.monitoring import counting, hourly_counts, statements
from django_durable.features.monitoring.failure_groups import ALL, FailureGroup
from django_durable.features.monitoring.models import HourlyCount
from django_durable.features.monitoring.statements import HOUR
from django_durable.runs.run_model import ENDED, Run
from django_durable.worker.models import Worker, lacking

Document = dict[str, Any]


class Lane(NamedTuple):
    queue: str
    workflow: str
    version: int
    format: int
    head: int
    due: int
    exact: bool


def seconds_since(moment: int | datetime, now: int) -> float:
    instant = moment if isinstance(moment, int) else instants.from_datetime(moment)
    return round(max(now - instant, 0) / instants.SECOND, 3)


def worker(row: Worker, now: int) -> Document:
    beat_at = instants.from_datetime(row.beat_at)
    return {
        **{name: getattr(row, name) for name in ("id", "host", "pid", "queues", "concurrency", "busy", "running")},
        "stopping": row.stopping,
        # It beats three times in a lease, and is listed for two.
        "late": 4 * (now - beat_at) > instants.from_datetime(row.expires_at) - beat_at,
        "up_seconds": seconds_since(row.started_at, now),
        "last_beat_seconds": seconds_since(row.beat_at, now),
    }


def due_lanes(now: int, due: counting.Counted) -> list[Lane]:
    # A short backlog is counted in full, however it is spread over the lanes.
    limit = bounds.COUNTED_IN_LANE + (due.number if due.exact else 0)
    rows = statements.due_lanes(moment=now, limit=limit + 1)
    return [Lane._make([*row[:-1], min(row[-1], limit), row[-1] <= limit]) for row in rows]


def _backlog(lanes: Sequence[Lane], now: int) -> Document:
    return {
        "due": sum(each.due for each in lanes),
        "oldest_due_seconds": max((seconds_since(each.head, now) for each in lanes), default=None),
        "exact": all(each.exact for each in lanes),
    }


def queues(lanes: Sequence[Lane], workers: Sequence[Worker], known: set[str], due: int, now: int) -> list[Document]:
    """Those that have runs due, that a worker names, or that are `known`. `due` is the figure for all together."""
    names = known | {each.queue for each in lanes} | {name for each in workers for name in each.queues}
    found = [
        {
            "name": name,
            **_backlog([each for each in lanes if each.queue == name], now),
            "workers": sum(each.serves(name) for each in workers),
        }
        for name in sorted(names)
    ]
    long = [each for each in found if not each["exact"]]
    for each in long:
        if long[1:]:
            each["due"] = counting.estimate(Run.objects.due(now).filter(queue=each["name"]), least=each["due"])
        else:
            each["due"] = max(each["due"], due - sum(other["due"] for other in found if other["exact"]))
    return found


def unserved(lanes: Sequence[Lane], workers: Sequence[Worker], now: int) -> list[Document]:
    """The due runs that no live worker can take."""
    alike = defaultdict(list)
    for each in lanes:
        if lack := lacking(workers, each):
            alike[each.queue, each.workflow, each.version, lack].append(each)
    return [
        {**dict(zip(("queue", "workflow", "version", "lacks"), key, strict=True)), **_backlog(members, now)}
        for key, members in alike.items()
    ]


def endings(now: int, *, exact: bool) -> list[Document]:
    """For each of the last day's hours: what the workers have tallied, and the runs that have ended since."""
    first = hourly_counts.first_hour(now)
    hours = {hour: dict.fromkeys(ENDED, 0) for hour in range(first, first + hourly_counts.HOURS)}
    since = first * HOUR - 1
    for hour, until, *counts in HourlyCount.objects.filter(hour__range=(first, now // HOUR)).values_list(
        "hour", "counted_until", *ENDED
    ):
        hours[hour], since = dict(zip(ENDED, counts, strict=True)), max(since, until)
    limit = ALL if exact else bounds.CHARTED
    rows = statements.endings(since=since, until=now, limit=limit + 1)
    for hour, status, count in rows:
        hours[hour][status] += count
    was_cut = sum(row[2] for row in rows) > limit
    unread = range((since + 1) // HOUR, min(row[0] for row in rows) + 1) if was_cut else range(0)
    return [
        {"hour": instants.to_utc(hour * HOUR).isoformat(), **counts, "exact": hour not in unread}
        for hour, counts in hours.items()
    ]


def busy_limits(*, exact: bool) -> tuple[list[Document], bool]:
    """The keys of limits at which runs wait, the longest line first, and whether every key was looked at."""
    most, limit = (ALL, ALL) if exact else (bounds.LINES_READ, bounds.COUNTED_IN_LINE)
    rows = statements.lines(lines=most + 1, limit=limit + 1)
    found = [
        dict(zip(("name", "key", "concurrency"), json.loads(terms), strict=True))
        | {"in_use": in_use, "waiting": min(waiting, limit), "exact": waiting <= limit}
        for terms, in_use, waiting in rows[:most]
        if terms
    ]
    return sorted(found, key=lambda each: (-each["waiting"], each["name"], each["key"])), len(rows) <= most


def failure_group(group: FailureGroup, now: int) -> Document:
    return {
        "status": group.status,
        "workflow": group.workflow,
        "step": group.example.step,
        "error": group.example.error,
        "cause": group.example.cause,
        "count": group.count,
        "exact": group.exact,
        "run_id": group.example.run_id,
        "last_failed_seconds": seconds_since(group.last_ended_at, now) if group.last_ended_at else None,
    }
