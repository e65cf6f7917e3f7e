"""Reads streams, and updates them for repairs and continue_as_new. An attempt writes its chunks in `writer.py`."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from django.db.models import Max

from django_durable.db import columns
from django_durable.db.dialects import to_json
from django_durable.db.encryption import UnreadableValueError
from django_durable.features.streams import statements
from django_durable.features.streams.models import ChunkBatch
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.live_address import identity_of

# A chunk's id is its batch's id times this, plus its index in the batch. The last index is reserved for `end_after`.
_IDS_PER_BATCH = 1000
BATCH_CHUNKS = _IDS_PER_BATCH - 1
# About how many bytes a live reader is given at a time.
_PAGE_BYTES = 128 * 1024


class Chunk(NamedTuple):
    """A value that a step emitted, or a reset, which tells the reader to drop earlier chunks with the same `step`."""

    id: int
    step: str
    name: str
    kind: Literal["data", "reset"]
    data: Any


class LiveState(NamedTuple):
    """What a live reader needs to know about a run. `progress` is (done, total) for its latest map."""

    identity: str
    began: int
    status: str
    progress: tuple[int, int] | None


class StreamCursor(NamedTuple):
    """A reader's position in a run's stream."""

    run_id: str
    began: int
    # The lowest batch id to read.
    first_batch: int
    # Only chunks with a higher id than this are wanted.
    after: int


def first_batch_after(chunk_id: int) -> int:
    """Return the lowest id that a batch can have if it holds a chunk after `chunk_id`."""
    return (chunk_id + 1) // _IDS_PER_BATCH


def end_after(chunk_id: int) -> int:
    """Return the id of the end event that follows this chunk.

    No chunk has that id, and it is lower than the id of any chunk that a retry of the run may add.
    """
    return chunk_id // _IDS_PER_BATCH * _IDS_PER_BATCH + BATCH_CHUNKS


def chunks_in(batches: Iterable[tuple[int, str, str, Any, str]], after: int) -> Iterator[Chunk]:
    """Yield the chunks with ids above `after`, from rows of (id, step, name, kind, data)."""
    for batch_id, step, name, kind, data in batches:
        for chunk_id, value in enumerate(json.loads(data), batch_id * _IDS_PER_BATCH):
            if chunk_id > after:
                yield Chunk(chunk_id, step, name, kind, value)


def read(run_id: str, after: int) -> list[Chunk]:
    """Return all of the run's chunks with ids above `after`."""
    batches = ChunkBatch.objects.of(run_id).filter(id__gte=first_batch_after(after))
    return list(chunks_in(batches.values_list("id", "step", "name", "kind", "data"), after))


def states(run_ids: Collection[str]) -> dict[str, LiveState]:
    """Return the state of each of the runs that exists, by run id."""
    found = {}
    rows = statements.states(run_ids=to_json(list(run_ids))) if run_ids else []
    for run_id, generation, began, status, raw_detail in rows:
        progress = None
        with suppress(UnreadableValueError):
            progress = raw_detail and itemgetter("done", "total")(json.loads(columns.from_column(raw_detail)))
        found[run_id] = LiveState(identity_of(generation, began), began, status, progress)
    return found


def pages(cursors: Sequence[StreamCursor]) -> dict[StreamCursor, tuple[list[Chunk], int]]:
    """Return, for each cursor that has batches ahead of it, a page of chunks and the next page's `first_batch`."""
    rows = [
        {"run": run, "began": began, "first": first, "place": n} for n, (run, began, first, _) in enumerate(cursors)
    ]
    found = {}
    selected = statements.pages(rows=to_json(rows), size=_PAGE_BYTES) if rows else ()
    for index, group in groupby(selected, itemgetter(0)):
        cursor = cursors[index]
        try:
            batches = [(*each[1:-1], columns.from_column(each[-1])) for each in group]
        except UnreadableValueError:
            # This reader waits until the key is back. The others go on.
            continue
        last_batch_id = batches[-1][0]
        found[cursor] = (list(chunks_in(batches, cursor.after)), last_batch_id + 1)
    return found


def end_history(run_id: str) -> None:
    """Mark the newest batch at continue_as_new. The stream continues, but no later repair resets what is in it."""
    newest = ChunkBatch.objects.of(run_id).values_list("id", flat=True).last()
    if newest:
        ChunkBatch.objects.filter(pk=newest).update(ends_history=True)


def withdraw(run_id: str, kept: Collection[Checkpoint]) -> None:
    """Append a reset for each step that a repair removes from the history, and for any that was in flight.

    The caller holds the run's row.
    """
    batches = ChunkBatch.objects.of(run_id).order_by()
    since = batches.filter(ends_history=True).aggregate(at=Max("id"))["at"] or 0
    latest_ids = batches.filter(id__gt=since).values("step").annotate(last=Max("id")).values("last")
    kept_paths = {each.call_path for each in kept}
    latest_batches = list(ChunkBatch.objects.filter(id__in=latest_ids).defer("data").order_by("id"))
    ChunkBatch.objects.bulk_create(
        ChunkBatch(
            **{name: getattr(each, name) for name in ("run_id", "run_began", "step", "name", "path")},
            number=each.number + 1,
            kind=ChunkBatch.RESET,
            data="[null]",
            total=latest_batches[-1].total,
        )
        for each in latest_batches
        if each.kind == ChunkBatch.DATA and each.path not in kept_paths
    )
