"""The end of a run's stream, as its page shows it."""

import json
from typing import NamedTuple

from django_durable.errors import printable
from django_durable.features.streams import store
from django_durable.features.streams.models import ChunkBatch
from django_durable.runs.run_model import Run

# Of the newest batches, and of their bytes.
_BATCHES, _BYTES = 1000, 64 * 1024


class Tail(NamedTuple):
    # Each step's name and what it emitted: text as it is, and any other value as a line of JSON.
    steps: list[tuple[str, str]]
    is_partial: bool


def tail(run: Run) -> Tail:
    batches = ChunkBatch.objects.of(run.pk)
    newest = list(batches.reverse().values_list("id", "total")[: _BATCHES + 1])
    shown = [pk for pk, total in newest[:_BATCHES] if total > newest[0][1] - _BYTES]
    if not shown:
        return Tail([], False)
    rows = batches.filter(id__gte=shown[-1]).values_list("id", "step", "name", "kind", "data")
    steps: dict[str, tuple[str, list[str]]] = {}
    for chunk in store.chunks_in(rows, 0):
        if chunk.kind == ChunkBatch.RESET:
            steps.pop(chunk.step, None)
        else:
            text = chunk.data if isinstance(chunk.data, str) else f"{json.dumps(chunk.data, ensure_ascii=False)}\n"
            steps.setdefault(chunk.step, (chunk.name, []))[1].append(text)
    return Tail([(name, printable("".join(texts))) for name, texts in steps.values()], len(shown) < len(newest))
