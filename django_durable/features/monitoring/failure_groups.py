"""Failed and blocked runs, in groups that have one cause."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from django_durable import bounds
from django_durable.features.monitoring import counting, statements
from django_durable.names import digest
from django_durable.runs.batches import START, Cursor
from django_durable.runs.run_model import Run

STATUSES = ("blocked", "failed")
# As a limit on rows, it is none.
ALL = 2**62
_PAGE = 1000
_SHOWN = 400
_LEAST_SHARE = 10
_VARYING = re.compile(
    r"""(?<![\w-])(?:
        (?!(?:^|(?<=with\ ))[A-Z]\w*:)      # Not the name of an exception, such as Http404.
        [\w-]*\d[\w-]*(?:[.,:/]\d[\w-]*)*   # A number, a time, or an id with a digit.
        | [a-z]{2,5}_(?=[a-z]*[A-Z])[A-Za-z]{12,}   # An id such as cus_NffrFeUfNVHibz.
        | [\w.+-]+@[\w.-]+
        | for\ input\ \d+\ \(.*?\),         # Which child of a map it was.
    )""",
    re.VERBOSE,
)


class FailedRun(NamedTuple):
    created_at: int
    run_id: str
    # None if it is blocked.
    ended_at: int | None
    error: str
    step: str
    # The same for failures at one step whose errors differ only in ids and numbers.
    cause: str


@dataclass
class FailureGroup:
    status: str
    workflow: str
    # Of the run that was started last.
    example: FailedRun
    # False if only some of the workflow's failures were read.
    exact: bool
    count: int = 0
    last_ended_at: int = 0


def _failure(row: Any) -> FailedRun:
    created_at, run_id, ended_at, error, step = row
    line, step = error.strip().partition("\n")[0], step or ""
    # A function's name is whole, digits and all. Another may have been made for one item, as "row 17" is.
    place = step if step.isidentifier() else _VARYING.sub("#", step)
    # Cut after the ids are gone, or a longer id would move the cut.
    cause = _digest(place, _VARYING.sub("#", line)[:_SHOWN])
    return FailedRun(created_at, run_id, ended_at, f"{line[:_SHOWN]}…" if line[_SHOWN:] else line, step, cause)


_digest = lru_cache(256)(digest)


def count(*, exact: bool) -> counting.Counted:
    """The failed runs that need attention."""
    found = statements.open_failures(limit=ALL if exact else bounds.COUNTED + 1)[0][0]
    return (
        counting.Counted(found, True)
        if exact
        else counting.settle(found, Run.objects.troubled().filter(status="failed"))
    )


def groups(*, exact: bool = False) -> list[FailureGroup]:
    """The largest first. Workflows share the runs that may be read, so that a flood in one hides no other."""
    budget = ALL if exact else bounds.GROUPED
    sizes = sorted(
        (size, status, workflow)
        for status in STATUSES
        for workflow, size in statements.troubled_workflows(status=status, limit=budget + 1)
    )
    found: dict[tuple[str, str, str], FailureGroup] = {}
    for index, (size, status, workflow) in enumerate(sizes):
        share = min(size, max(budget // (len(sizes) - index), _LEAST_SHARE))
        budget -= share
        for each in walk(status, workflow) if exact else _newest(status, workflow, share):
            if (group := found.get(key := (status, workflow, each.cause))) is None:
                group = found[key] = FailureGroup(status, workflow, each, share == size)
            group.count += 1
            group.example = max(group.example, each)
            group.last_ended_at = max(group.last_ended_at, each.ended_at or 0)
    return sorted(found.values(), key=lambda each: (-each.count, -each.last_ended_at))


def _newest(status: str, workflow: str, limit: int) -> Iterator[FailedRun]:
    return map(_failure, statements.newest_troubled(status=status, workflow=workflow, limit=limit))


def walk(status: str, workflow: str, after: Cursor = START) -> Iterator[FailedRun]:
    """All of a workflow's that need attention, in the order of their starts."""
    asked = {"status": status, "workflow": workflow, "limit": _PAGE}
    while rows := statements.next_troubled(created_at=after[0], id=after[1], **asked):
        yield from map(_failure, rows)
        after = rows[-1][:2]
