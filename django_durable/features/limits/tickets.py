"""A run's side of a limit: joining a line, taking a turn and leaving it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from django_durable import conf, db, instants
from django_durable.db import clock, locking
from django_durable.db.dialects import to_json
from django_durable.definition.limit import LimitQueue
from django_durable.features.limits import admission, ticket_sql
from django_durable.features.limits.models import OUTLIVED, WHOLE_RUN, LimitTicket
from django_durable.runs.run_model import Run
from django_durable.runs.run_sql import FencedWrite, Row

# A start counts against a rate from this long after it, or from its end if that is sooner. It is the time that a step
# has for reaching the provider, whose own count begins only then.
MARGIN = instants.SECOND // 10


def request(line: LimitQueue, priority: int) -> Row:
    """With a lease's fence and a "call", the row that asks for a turn."""
    return {**admission.columns_of(line), "priority": priority, "calls_worker": True, "of": line}


def _json(rows: Iterable[Row]) -> str:
    return to_json([{**row, "of": None} for row in rows])


def join_new(lines: Mapping[str, LimitQueue], priority: int) -> None:
    """For runs that this transaction has made, by their ids. One look at each line is enough for them all."""
    last = {line: run_id for run_id, line in lines.items()}
    rows = [
        {**request(line, priority), "run_id": run_id, "call": WHOLE_RUN, "calls_worker": last[line] == run_id}
        for run_id, line in lines.items()
    ]
    ticket_sql.join(rows=_json(rows))


def stand_in_line(row: Row) -> bool:
    """Join, unless the call has a turn already. True if it need not wait. The caller holds the run's row."""
    ticket_sql.join(rows=_json([row]))
    admission.admit_now([row["of"]], {(row["run_id"], row["call"])})
    return ticket_sql.state_of(rows=_json([row])) != [("waiting",)]


class _Shared(FencedWrite):
    """Shares a commit as other writes do. A run may have several under way, so each row is marked as "made" itself."""

    def __init__(self, work: Callable[[list[Row]], Iterable[Sequence[Any]]]) -> None:
        self._work = work

    def __call__(self, rows: list[Row], *, aware: bool = False) -> dict[str, int | None]:
        made = {(run_id, call) for run_id, call, *_ in self._work(rows)}
        for row in rows:
            row["made"] = (row["run_id"], row["call"]) in made
        return {}


def _start(rows: list[Row]) -> list[Any]:
    span, margin = instants.span(conf.get().lease), 0 if clock.override else MARGIN
    return [row for row in ticket_sql.start(rows=_json(rows), span=span, margin=margin) if row[2] == "taken"]


def _join_and_start(rows: list[Row]) -> list[Any]:
    with locking.engine_transaction():
        ticket_sql.join_fenced(rows=_json(rows))
        admission.admit_now([row["of"] for row in rows], {(row["run_id"], row["call"]) for row in rows})
        return _start(rows)


def _leave(rows: list[Row]) -> list[Any]:
    left = ticket_sql.leave(rows=_json(rows))
    # A run leaves its own turn as its pass ends, when whoever ran that pass looks for work anyway.
    if any(is_awaited and call != WHOLE_RUN for _, call, is_awaited in left):
        db.notify()
    return left


def _leave_and_admit(rows: list[Row]) -> list[Any]:
    with locking.engine_transaction():
        left = _leave(rows)
        admission.admit_now([row["of"] for row in rows], ())
        return left


start, join_and_start = _Shared(_start), _Shared(_join_and_start)
leave, leave_and_admit = _Shared(_leave), _Shared(_leave_and_admit)


def leave_when_unlocked(rows: list[Row]) -> None:
    with locking.engine_transaction():
        ticket_sql.leave_when_unlocked(rows=_json(rows))
        db.notify()


def drop(run_ids: Iterable[str], calls: Iterable[str]) -> None:
    """Give up turns that no step is using. The caller holds the runs' rows."""
    if ticket_sql.drop(run_ids=to_json(list(run_ids)), calls=to_json(list(calls))):
        db.notify()


def note_endings(run_ids: Sequence[str], now: int) -> None:
    """Of runs that were cancelled. A turn that a pass is using is freed only when that pass lets go, or dies."""
    if LimitTicket.objects.filter(run__in=run_ids).update(look_at=now, expires_at=None):
        db.notify()


def part_from_passes(run_ids: Sequence[str]) -> None:
    """Of locked runs whose passes lose their leases. Each pass keeps its slot, and the run gets another."""
    for turn in LimitTicket.objects.filter(run__in=run_ids, call=WHOLE_RUN, lease__isnull=False).select_for_update():
        LimitTicket.objects.filter(pk=turn.pk).update(call=OUTLIVED, look_at=db.now(), expires_at=None)
        turn.pk = turn.lease = turn.counts_until = None
        turn.save()


def admitted_calls(run_id: str) -> list[str]:
    return [call for (call,) in ticket_sql.admitted_calls(run_id=run_id)]


def lines_held_by_family(run_id: str) -> dict[int, str]:
    """Each line in which the run or an ancestor has a turn as a whole, with that run's id."""
    family = [run_id]
    while parent := Run.objects.filter(pk=family[-1]).values_list("parent", flat=True).first():
        family.append(parent)
    held = LimitTicket.objects.filter(run__in=family, call=WHOLE_RUN, run__ended_at=None).exclude(state="spent")
    return dict(held.values_list("line", "run"))
