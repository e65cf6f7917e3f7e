"""A run's checkpoints, as a pass holds them."""

from dataclasses import dataclass
from functools import partial
from itertools import starmap

from django_durable.db import run_sql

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


def load(run_id: str) -> list[Entry]:
    return list(starmap(partial(Entry, run_id), run_sql.history(run_id=run_id)))
