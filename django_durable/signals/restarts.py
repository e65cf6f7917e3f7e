"""Restarts a run that has completed without reading a signal that was sent with `restart=True`.

A sender locks no run that is unfinished. The router marks that run as `restartable`, and a run so marked hands its
signals back to the router as it completes. Both hold the run's row, so whichever is second sees the other.
"""

from collections.abc import Collection

from django.db.models import Q

from django_durable import db
from django_durable.db import faults
from django_durable.log import logger
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.restarts import Start, replace
from django_durable.runs.run_model import Run, RunQuerySet
from django_durable.signals.models import BufferedSignal


def note_completion(run_id: str) -> None:
    """The caller holds the run's row."""
    if BufferedSignal.objects.filter(restarts=run_id, routed=True).update(routed=False):
        db.notify()


def route(run_ids: Collection[str]) -> tuple[int, set[str]]:
    """For the runs that new signals may restart. Returns how many were, and those that were locked."""
    if not run_ids:
        return 0, set()
    named = Run.objects.filter(pk__in=run_ids)
    held = dict(named.locked(skip=True).values_list("pk", "status"))
    locked = set(named.values_list("pk", flat=True)) - set(held)
    Run.objects.filter(pk__in=held, restartable=False).update(restartable=True)
    restarted = 0
    for run_id, status in held.items():
        if status != "completed" or (start := _owed(run_id)) is None:
            continue
        # Deleting a run writes to its children.
        children = Run.objects.filter(parent=run_id)
        if len(children.locked(skip=True).values_list("pk")) < children.count():
            locked.add(run_id)
        else:
            restarted += _try_to_replace(start)
    return restarted, locked


def _try_to_replace(start: Start) -> bool:
    """The project may refuse the deletion, as a protected foreign key does. That must not stop every other signal."""
    try:
        with db.transaction():
            return bool(replace(start))
    except Exception as error:
        if faults.blame_for(error) or faults.is_lock_timeout(error):
            raise
        logger.exception("Run %r could not be restarted. Its signal stays buffered.", start.run.run_id)
        return False


def _owed(run_id: str) -> Start | None:
    """That of its oldest unread signal on a token that it has taken from. On any other it might restart for ever."""
    unread = BufferedSignal.objects.filter(restarts=run_id)
    waits = Checkpoint.objects.filter(run=run_id, status="completed")
    earlier = Run.objects.filter(pk=run_id).values("restart_token")
    taken_from = Q(token__in=waits.values("token")) | Q(token__in=earlier)
    text = unread.filter(taken_from).values_list("restart_with", flat=True).first()
    return Start.loads(run_id, text) if text else None


def runs_with_unread_signals() -> RunQuerySet:
    """Return the runs that ended without reading such a signal, and that will not restart by themselves."""
    unread = BufferedSignal.objects.filter(restarts__isnull=False, routed=True)
    return Run.objects.filter(pk__in=unread.values("restarts")).exclude(ended_at=None)
