"""Cancelling a run's descendants.

SQLite has one writer, so cancelling a large map in one transaction would lock the site out. There the transaction only
buffers a **reminder**, and the children are cancelled in batches after the commit. A child that is claimed meanwhile
finds the reminder and cancels itself. If the process dies, the router finishes the work.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from django_durable import db, instants
from django_durable.db import clock
from django_durable.db.connections import in_turns, is_postgres
from django_durable.features.children import store
from django_durable.features.children.tokens import CANCEL_PREFIX, MAP_PREFIX
from django_durable.payloads import dumps
from django_durable.runs import actors, endings
from django_durable.runs.batches import batches
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import Run
from django_durable.runs.undo import Undo
from django_durable.signals import signal_sql
from django_durable.signals.models import BufferedSignal

# A map with more children than this is cancelled in batches of this size.
BATCH = 1000
# The router takes over a reminder that has made no progress for this long.
_ABANDONED_AFTER = instants.SECOND


def cancel_with_descendants(run_ids: Sequence[str], undo: Undo) -> None:
    """Cancel locked, unfinished runs and all their descendants."""
    for batch in batches(run_ids):
        _cancel(batch, undo)
    cancel_descendants(run_ids, undo)


def _cancel(run_ids: Sequence[str], undo: Undo) -> None:
    """Cancel locked, unfinished runs, and give them the audit entry of the ancestor that they are cancelled with."""
    actors.record_cancel_of_descendants(run_ids)
    endings.cancel_locked(run_ids, undo)


def cancel_descendants(parents: Sequence[str], undo: Undo) -> None:
    """Cancel the unfinished descendants of locked runs, one level of the tree at a time."""
    while parents:
        children = [
            Run.unscoped.filter(parent__in=batch).exclude(parent_token__in=_defer_large_maps(batch, undo))
            for batch in batches(parents)
        ]
        unfinished = [pk for each in children for pk in each.lock_unfinished()]
        # A child that has ended may have left children of its own running.
        parents = [pk for each in children for pk in each.values_list("pk", flat=True)]
        for batch in batches(unfinished):
            _cancel(batch, undo)
            # Tell a failed parent too. It can be retried, and would otherwise wait for ever.
            orphans = Run.unscoped.filter(pk__in=batch, parent__status="failed").values_list("pk", flat=True)
            for orphan in orphans:
                store.tell_parent(orphan)


def cancel_map(run_id: str, progress: dict[str, Any], undo: Undo) -> None:
    """Cancel the unfinished children of one map, with their descendants. The caller holds the parent's row."""
    if _is_large(progress):
        _defer(progress, undo)
    else:
        children = Run.unscoped.filter(parent=run_id, parent_token=MAP_PREFIX + progress["prefix"])
        cancel_with_descendants(children.lock_unfinished(), undo)


def is_being_cancelled(progress: dict[str, Any]) -> bool:
    """Return whether some of the map's children are still to be cancelled."""
    return BufferedSignal.unscoped.filter(token=_reminder_token(progress)).exists()


def take_over(reminder_ids: Collection[int]) -> bool:
    """Cancel one batch for each of these reminders that nobody is working on. Return whether there was one."""
    abandoned = BufferedSignal.unscoped.filter(pk__in=reminder_ids, sent_at__lte=db.now() - _ABANDONED_AFTER)
    return bool([_cancel_batch(token) for token in abandoned.values_list("token", flat=True)])


def _may_defer() -> bool:
    # Under the test kit there is no site to lock out, and there may be no commit.
    return not (is_postgres() or clock.override)


def _is_large(progress: dict[str, Any]) -> bool:
    return progress["total"] > BATCH and _may_defer()


def _reminder_token(progress: dict[str, Any]) -> str:
    return CANCEL_PREFIX + MAP_PREFIX + str(progress["prefix"])


def _defer_large_maps(parents: Sequence[str], undo: Undo) -> list[str]:
    """Defer the cancelling of these runs' large maps, and return those maps' tokens."""
    if not _may_defer():
        return []
    maps = Checkpoint.unscoped.filter(run__in=parents, kind="map", detail__isnull=False)
    large = [progress for progress in maps.values_list("detail", flat=True) if _is_large(progress)]
    for progress in large:
        _defer(progress, undo)
    return [MAP_PREFIX + progress["prefix"] for progress in large]


def _defer(progress: dict[str, Any], undo: Undo) -> None:
    """Cancel the map's children that are in a pass now, and the rest after the commit."""
    token = _reminder_token(progress)
    BufferedSignal.unscoped.filter(token=token).delete()
    state = {"prefix": progress["prefix"], "total": progress["total"], "next": 0, "undo": undo}
    signal_sql.buffer(token, dumps({**state, "entry": actors.cancel_entry()}))
    running = Run.unscoped.filter(status="running", parent_token=MAP_PREFIX + progress["prefix"])
    cancel_with_descendants(running.lock_unfinished(), undo)
    db.connection().on_commit(lambda: in_turns(partial(_cancel_batch, token)), robust=True)


def _cancel_batch(token: str) -> bool:
    """Cancel the next batch of the children that a reminder is about. Return whether any are left."""
    reminder = BufferedSignal.unscoped.filter(token=token)
    state = reminder.values_list("payload", flat=True).first()
    if state is None:
        return False
    undo = Undo(state["undo"])
    indexes = range(state["next"], min(state["next"] + BATCH, state["total"]))
    run_ids = [f"{state['prefix']}-{index}" for index in indexes]
    with actors.cancelling_for(state.get("entry")):
        for batch in batches(run_ids):
            _cancel(Run.unscoped.filter(pk__in=batch).lock_unfinished(), undo)
        cancel_descendants(run_ids, undo)
    if indexes.stop == state["total"]:
        reminder.delete()
        return False
    reminder.update(payload={**state, "next": indexes.stop}, sent_at=db.now())
    return True
