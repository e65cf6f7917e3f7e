"""A run's checkpoints, as a pass holds them."""

from collections.abc import Iterable
from dataclasses import dataclass

from django_durable.db import run_sql
from django_durable.db.dialects import to_json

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


def load(run_ids: Iterable[str]) -> dict[str, list[Entry]]:
    histories: dict[str, list[Entry]] = {run_id: [] for run_id in run_ids}
    if histories:
        for row in run_sql.histories(run_ids=to_json(list(histories))):
            histories[row[0]].append(Entry(*row))
    return histories
