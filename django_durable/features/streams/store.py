"""Reading streams, and what repairs do to them. An attempt writes its own chunks, through `db/stream_sql.py`."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from django.db.models import Max

from django_durable.db.dialects import to_json
from django_durable.features.streams import statements
from django_durable.features.streams.models import ChunkBatch
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.live_address import identity_of

# A chunk's id is its batch's times this, plus its place in the batch. The last place is left free for `end_after`.
_PLACES = 1000
BATCH_CHUNKS = _PLACES - 1
# About how much a live reader is given at a time.
_PAGE_BYTES = 128 * 1024


class Chunk(NamedTuple):
    """A value that a step emitted, or a reset: word to drop the earlier chunks that have the same `step`."""

    id: int
    step: str
    name: str
    kind: Literal["data", "reset"]
    data: Any


class LiveState(NamedTuple):
    identity: str
    began: int
    status: str
    progress: tuple[int, int] | None


class StreamCursor(NamedTuple):
    run_id: str
    began: int
    # The lowest id of a batch, and the id of the last chunk that is not wanted.
    first: int
    after: int


def first_batch_after(chunk_id: int) -> int:
    """The lowest id that a batch with a later chunk can have."""
    return (chunk_id + 1) // _PLACES


def end_after(chunk_id: int) -> int:
    """An id for a stream's end, which no chunk has. It comes before any that a retry of the run may add."""
    return chunk_id // _PLACES * _PLACES + BATCH_CHUNKS


def chunks_in(batches: Iterable[tuple[int, str, str, Any, str]], after: int) -> Iterator[Chunk]:
    for batch_id, step, name, kind, data in batches:
        for chunk_id, value in enumerate(json.loads(data), batch_id * _PLACES):
            if chunk_id > after:
                yield Chunk(chunk_id, step, name, kind, value)


def read(run_id: str, after: int) -> list[Chunk]:
    batches = ChunkBatch.objects.of(run_id).filter(id__gte=first_batch_after(after))
    return list(chunks_in(batches.values_list("id", "step", "name", "kind", "data"), after))


def states(run_ids: Collection[str]) -> dict[str, LiveState]:
    found = {}
    rows = statements.states(run_ids=to_json(list(run_ids))) if run_ids else []
    for run_id, generation, began, status, detail in rows:
        progress = detail and itemgetter("done", "total")(json.loads(detail))
        found[run_id] = LiveState(identity_of(generation, began), began, status, progress)
    return found


def pages(cursors: Sequence[StreamCursor]) -> dict[StreamCursor, tuple[list[Chunk], int]]:
    """For each cursor that has batches ahead of it: their chunks, and the `first` of the next page."""
    rows = [
        {"run": run, "began": began, "first": first, "place": n} for n, (run, began, first, _) in enumerate(cursors)
    ]
    found = {}
    for place, group in groupby(statements.pages(rows=to_json(rows), size=_PAGE_BYTES) if rows else (), itemgetter(0)):
        batches = [each[1:] for each in group]
        found[cursors[place]] = list(chunks_in(batches, cursors[place].after)), batches[-1][0] + 1
    return found


def end_history(run_id: str) -> None:
    """At continue_as_new. The stream goes on, and no repair can reach what is in it so far."""
    if newest := ChunkBatch.objects.of(run_id).values_list("id", flat=True).last():
        ChunkBatch.objects.filter(pk=newest).update(ends_history=True)


def withdraw(run_id: str, kept: Collection[Checkpoint]) -> None:
    """Reset the steps that a repair cuts out of the history, and any that was in flight. The caller holds the run."""
    batches = ChunkBatch.objects.of(run_id).order_by()
    since = batches.filter(ends_history=True).aggregate(at=Max("id"))["at"] or 0
    lasts = batches.filter(id__gt=since).values("step").annotate(last=Max("id")).values("last")
    paths = {each.path or str(each.position) for each in kept}
    standing = list(ChunkBatch.objects.filter(id__in=lasts).defer("data").order_by("id"))
    ChunkBatch.objects.bulk_create(
        ChunkBatch(
            **{name: getattr(each, name) for name in ("run_id", "run_began", "step", "name", "path")},
            number=each.number + 1,
            kind=ChunkBatch.RESET,
            data="[null]",
            total=standing[-1].total,
        )
        for each in standing
        if each.kind == ChunkBatch.DATA and each.path not in paths
    )
