"""A run's side of a limit: joining a queue, taking a ticket and releasing it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from django_durable import conf, db, instants
from django_durable.db import clock, locking
from django_durable.db.dialects import to_json
from django_durable.definition.limit import LimitQueue
from django_durable.features.limits import admission, admission_sql, ticket_sql
from django_durable.features.limits.models import OUTLIVED, WHOLE_RUN, LimitTicket
from django_durable.runs.run_model import Run
from django_durable.runs.run_sql import FencedWrite, Row

# A start counts against a rate from this long after the start, or from the step's end if that is sooner. The margin is
# the time that a step has to reach the provider, whose own count begins only then.
MARGIN = instants.SECOND // 10


def request(queue: LimitQueue, priority: int) -> Row:
    """Return the row that requests a ticket. The caller adds a "call", and a lease's fence or a "run_id"."""
    return {**admission.columns_of(queue), "priority": priority, "calls_worker": True, "limit_queue": queue}


def _json(rows: Iterable[Row]) -> str:
    """Return the rows as JSON, without "limit_queue", which holds the LimitQueue object."""
    return to_json([{**row, "limit_queue": None} for row in rows])


def enqueue_new_runs(queues: Mapping[str, LimitQueue], priority: int) -> None:
    """Add a waiting ticket for each run that this transaction has created. `queues` has each run's, by its id.

    Only the last ticket in each queue asks for a check, since one check serves them all.
    """
    last_run_in = {queue: run_id for run_id, queue in queues.items()}
    rows = [
        {**request(queue, priority), "run_id": run_id, "call": WHOLE_RUN, "calls_worker": last_run_in[queue] == run_id}
        for run_id, queue in queues.items()
    ]
    ticket_sql.join(rows=_json(rows))


def enqueue(row: Row) -> bool:
    """Join the queue, unless the call has a ticket already, and try to admit. Return True if the call need not wait.

    The caller holds the run's row.
    """
    ticket_sql.join(rows=_json([row]))
    admission.admit_now([row["limit_queue"]], {(row["run_id"], row["call"])})
    return ticket_sql.state_of(rows=_json([row])) != [("waiting",)]


class _TicketWrite(FencedWrite):
    """A write to tickets that shares a commit as other fenced writes do.

    A run may have several under way, so the result is reported in each row's "made", and not by run.
    """

    def __init__(self, work: Callable[[list[Row]], Iterable[Sequence[Any]]]) -> None:
        self._work = work

    def __call__(self, rows: list[Row], *, aware: bool = False) -> dict[str, int | None]:
        made = {(run_id, call) for run_id, call, *_ in self._work(rows)}
        for row in rows:
            row["made"] = (row["run_id"], row["call"]) in made
        return {}


def _start(rows: list[Row]) -> list[Any]:
    """Take the tickets, and return a row for each that was taken."""
    span = instants.span(conf.get().lease)
    margin = 0 if clock.override else MARGIN
    return [row for row in ticket_sql.start(rows=_json(rows), span=span, margin=margin) if row[2] == "taken"]


def _join_and_start(rows: list[Row]) -> list[Any]:
    """Join the queues, admit what fits, and take the admitted tickets, in one transaction."""
    with locking.engine_transaction():
        ticket_sql.join_fenced(rows=_json(rows))
        admission.admit_now([row["limit_queue"] for row in rows], {(row["run_id"], row["call"]) for row in rows})
        return _start(rows)


def _leave(rows: list[Row]) -> list[Any]:
    """Release the tickets, and notify the workers if a step's ticket has others waiting behind it."""
    released = ticket_sql.leave(rows=_json(rows))
    # A whole-run ticket needs no notification. It is released as its pass ends, when the worker looks for work anyway.
    if any(is_awaited and call != WHOLE_RUN for _, call, is_awaited in released):
        db.notify()
    return released


def _leave_and_admit(rows: list[Row]) -> list[Any]:
    """Release the tickets and admit the next in their queues, in one transaction."""
    with locking.engine_transaction():
        released = _leave(rows)
        admission.admit_now([row["limit_queue"] for row in rows], ())
        return released


start = _TicketWrite(_start)
join_and_start = _TicketWrite(_join_and_start)
leave = _TicketWrite(_leave)
leave_and_admit = _TicketWrite(_leave_and_admit)


def leave_when_unlocked(rows: list[Row]) -> None:
    """Release the tickets outside a shared commit, waiting for any lock on them."""
    with locking.engine_transaction():
        ticket_sql.leave_when_unlocked(rows=_json(rows))
        db.notify()


def drop(run_ids: Iterable[str], calls: Iterable[str]) -> None:
    """Give up tickets that no step is using. The caller holds the runs' rows."""
    if ticket_sql.drop(run_ids=to_json(list(run_ids)), calls=to_json(list(calls))):
        db.notify()


def mark_cancelled(run_ids: Sequence[str], now: int) -> None:
    """Mark the tickets of cancelled runs to be checked.

    A ticket that a pass is using is freed only when that pass releases it, or dies.
    """
    if LimitTicket.objects.filter(run__in=run_ids).update(look_at=now, expires_at=None):
        db.notify()


def mark_paused() -> None:
    """Mark the tickets that paused runs were given and have not taken, so that a worker gives them to other runs."""
    if admission_sql.mark_paused():
        db.notify()


def detach_from_passes(run_ids: Sequence[str]) -> None:
    """Give each locked run a copy of the whole-run ticket that its pass is using, as the pass loses its lease.

    The pass keeps its slot, through the original ticket, which becomes OUTLIVED.
    """
    for ticket in LimitTicket.objects.filter(run__in=run_ids, call=WHOLE_RUN, lease__isnull=False).select_for_update():
        LimitTicket.objects.filter(pk=ticket.pk).update(call=OUTLIVED, look_at=db.now(), expires_at=None)
        # Saving without a primary key inserts the copy.
        ticket.pk = None
        ticket.lease = None
        ticket.counts_until = None
        ticket.save()


def admitted_calls(run_id: str) -> list[str]:
    """Return the run's calls whose tickets are admitted and not yet taken."""
    return [call for (call,) in ticket_sql.admitted_calls(run_id=run_id)]


def queues_held_with_ancestors(run_id: str) -> dict[int, str]:
    """Return the queues in which the run or an ancestor has a whole-run ticket, as that run's id by queue id."""
    family = [run_id]
    while parent := Run.unscoped.filter(pk=family[-1]).values_list("parent", flat=True).first():
        family.append(parent)
    held = LimitTicket.objects.filter(run__in=family, call=WHOLE_RUN, run__ended_at=None).exclude(state="spent")
    return dict(held.values_list("line", "run"))
