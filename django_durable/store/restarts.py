"""Starting an ended run afresh under its id: at once, or when it completes with a signal that asks for that unread.

A sender locks no run that is unfinished. The router marks that run as `restartable`, and a run so marked hands its
signals back to the router as it completes. Both hold the run's row, so whichever is second sees the other.
"""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from django.db.models import Q

from django_durable import db
from django_durable.db import faults
from django_durable.durations import Delay
from django_durable.log import logger
from django_durable.models import BufferedSignal, Checkpoint, Run
from django_durable.store import runs


class Start(NamedTuple):
    """All that `start()` was given, in a form that needs none of the workflow's code."""

    run: runs.NewRun
    terms: runs.Terms
    delay: Delay

    def insert(self) -> list[dict[str, Any]]:
        return runs.insert(self.terms, [self.run], self.delay)

    def dumps(self) -> str:
        return json.dumps([self.run.input, self.terms, self.delay])

    @staticmethod
    def loads(run_id: str, text: str) -> "Start":
        input, terms, delay = json.loads(text)
        return Start(runs.NewRun(run_id, input), terms, Delay(*delay))


def restart(start: Start) -> list[dict[str, Any]]:
    """The new run's columns, or nothing if the old one turns out to have been revived or replaced."""
    with db.transaction():
        ended = Run.objects.filter(pk=start.run.run_id, workflow=start.terms["workflow"]).exclude(ended_at=None)
        return _replace(start) if ended.locked().values_list("pk") else []


def _replace(start: Start) -> list[dict[str, Any]]:
    """The caller holds the old run's row."""
    run = Run.objects.filter(pk=start.run.run_id)
    run.only("pk").delete()
    made = start.insert()
    # Signals that the old run left unread have been routed, and will not mark the new one.
    run.update(restartable=True)
    return made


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
            return bool(_replace(start))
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
