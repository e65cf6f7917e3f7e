"""Who goes next in a limit's line. Slots are counted from the turns themselves, so none can be freed twice.

Whoever joins a line or leaves it only marks their own turn for a look, and a worker then admits for many lines at once.
So no transaction of a user's ever holds a line.
"""

import json
from collections.abc import Container, Iterable
from itertools import groupby
from typing import NamedTuple

from django_durable import conf, db, instants
from django_durable.db import locking
from django_durable.db.dialects import to_json
from django_durable.definition import limit
from django_durable.definition.limit import LimitConfig, LimitQueue
from django_durable.features.limits import admission_sql
from django_durable.features.limits.models import WHOLE_RUN, LimitTicket
from django_durable.signals import signal_sql

# A newcomer waits for the batch under way and then for its own, so a large one lets a flood delay other keys.
_BATCH = 50
# Of one line, at once.
_HEADS = 100
# How soon to come back to a line whose head is locked.
_SOON = instants.SECOND // 10


class _Due(NamedTuple):
    id: int
    line: int
    name: str
    key: str
    concurrency: int | None
    rate: int | None
    period: int | None
    call: str
    state: str
    lease: str | None
    expires_at: int | None
    counts_until: int | None
    # When the run's lease expires if it is this turn's, or else 0. None if the run is over.
    run_expires_at: int | None
    now: int
    has_line: bool


def admit_due(*, take_over: bool = True) -> bool:
    """Look at one batch of the turns that ask for it. False if none could be. Leases expire only with `take_over`."""
    with locking.engine_transaction():
        due = [each for each in map(_Due._make, admission_sql.due(limit=_BATCH)) if each.has_line]
        revised = [_revised(each, take_over) for each in due]
        if gone := [each for each in revised if _is_gone(each)]:
            admission_sql.delete(rows=to_json(gone))
        if kept := [each for each in revised if not _is_gone(each)]:
            admission_sql.revise(rows=to_json(kept))
        _admit({each.line: _line_of(each) for each in due}, awake=())
    return bool(due)


def _is_gone(turn: dict[str, object]) -> bool:
    return turn["state"] in ("spent", "pause") and turn["look_at"] is None


def _line_of(turn: _Due) -> LimitQueue:
    return LimitQueue(
        turn.name, turn.key, limit.defined.get(turn.name) or LimitConfig(turn.concurrency, turn.rate, turn.period)
    )


def _revised(turn: _Due, take_over: bool) -> dict[str, object]:
    now, state = turn.now, turn.state
    # Until its run is taken over, a pass that was held up can go on. It needs its lease here to free the slot.
    may_go_on = not take_over or (turn.call == WHOLE_RUN and turn.run_expires_at)
    expires_at = turn.expires_at or now + instants.span(conf.get().lease)
    expiry = max(expires_at, turn.run_expires_at or 0, now + instants.SECOND if may_go_on else 0)
    lease = turn.lease if expiry > now else None
    is_over = turn.run_expires_at is None or (state == "taken" and turn.call != WHOLE_RUN)
    counts_until = turn.counts_until if (turn.counts_until or 0) > now else None
    if is_over and not lease and state != "pause":
        state, counts_until = "spent", None if state == "admitted" else counts_until
    moments = (lease and expiry, state != "admitted" and counts_until)
    look_at = min(filter(None, moments), default=None)
    times = {"expires_at": expires_at, "counts_until": counts_until, "look_at": look_at}
    return {"id": turn.id, "state": state, "lease": lease, **times}


def admit_now(lines: Iterable[LimitQueue], awake: Container[tuple[str, str]]) -> None:
    """In the caller's transaction, for those that no one else is looking at. The `awake` calls' runs are not woken."""
    by_id = {line.id: line for line in lines}
    locks = admission_sql.lock_lines(rows=to_json([{"line": each} for each in by_id]))
    _admit({each: by_id[each] for each, is_held in locks if is_held}, awake)


def _admit(lines: dict[int, LimitQueue], awake: Container[tuple[str, str]]) -> None:
    if not lines:
        return
    asked = [{"line": each, "concurrency": line.terms.concurrency} for each, line in lines.items()]
    most = min(max(_room(line.terms, 0, 0) for line in lines.values()), _HEADS)
    chosen, unfinished = [], {}
    for each, held, counted, paused_until, lowest, heads in admission_sql.survey(rows=to_json(asked), limit=most):
        room = 0 if paused_until else _room(lines[each].terms, held, counted)
        waiting = sorted(json.loads(heads or "[]"))
        if lowest is not None and not paused_until:
            room += _outrank(each, lowest, [-rank for rank, *_ in waiting[room:]])
        chosen += [(each, turn, run_id, call) for _, turn, run_id, call in waiting[:room]]
        if len(waiting) == most < room:
            unfinished[each] = 0
    if not chosen:
        return
    rows = [{"id": turn, "period": lines[each].terms.period} for each, turn, _, _ in chosen]
    granted = {turn for (turn,) in admission_sql.grant(rows=to_json(rows))}
    if asleep := [run_id for _, turn, run_id, call in chosen if turn in granted and (run_id, call) not in awake]:
        signal_sql.wake(run_ids=to_json(asleep))
        db.notify()
    unfinished |= {each: _SOON for each, turn, _, _ in chosen if turn not in granted}
    for each, span in unfinished.items():
        mark(lines[each], "spent", db.now() + span)


def _outrank(line: int, lowest: int, priorities: list[int]) -> int:
    """For how many of those who wait it has made room, by sending back others that are less urgent and have not begun.

    Those may be behind a long backlog for a worker, and would keep an urgent run waiting for all of it.
    """
    made = 0
    for priority, alike in groupby(each for each in priorities if each > lowest):
        made += len(admission_sql.revoke(line=line, priority=priority, limit=len(list(alike))))
    return made


def _room(terms: LimitConfig, held: int, counted: int) -> int:
    rooms = [most - used for most, used in ((terms.concurrency, held), (terms.rate, counted)) if most]
    return max(min(rooms), 0)


def mark(line: LimitQueue, state: str, moment: int) -> None:
    """Have the line looked at then. A "pause" also stops it until then."""
    LimitTicket.objects.create(
        **columns_of(line), priority=0, state=state, look_at=moment, counts_until=moment if state == "pause" else None
    )


def columns_of(line: LimitQueue) -> dict[str, object]:
    return {"line": line.id, "name": line.name, "key": line.key, **line.terms._asdict()}
