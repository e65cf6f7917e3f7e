"""A run's checkpoints, as a pass holds them."""

import json
from dataclasses import dataclass
from functools import partial
from itertools import starmap

from django_durable.db import run_sql
from django_durable.models.checkpoint import SETTLED
from django_durable.store.claims import Snapshot

NEW = "new"


@dataclass(slots=True)
class Entry:
    """A checkpoint whose values are still JSON text: replay decodes only what it returns."""

    run_id: str
    position: int
    kind: str
    name: str
    status: str = NEW
    result: str | None = None
    error: str | None = None
    token: str | None = None
    detail: str | None = None
    attempts: int = 0
    wake_at: int | None = None


def load(run: Snapshot, *, claimed: bool) -> list[Entry]:
    """The checkpoints that came with the snapshot if they can be trusted, or else those in the table."""
    if not run.last:
        return []
    entries = [Entry(run.run_id, *row) for row in sorted(json.loads(run.checkpoints or "[]"))]
    # A claim reads these before it has the run's row. A sender, a cancel or the last holder may have written since.
    if len(entries) == run.last.position and not (claimed and (run.crashes or run.cancelling)):
        last = entries[-1]
        if claimed and last.status == "sleeping" and last.wake_at is not None and last.wake_at <= run.now:
            # As the claim has recorded.
            last.status = "completed"
        if last.status in SETTLED or not claimed:
            return entries
    return list(starmap(partial(Entry, run.run_id), run_sql.history(run_id=run.run_id)))
