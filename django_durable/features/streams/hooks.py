"""The hooks through which the kernel calls streams."""

from collections.abc import Mapping

from django_durable.db.dialects import Dialect
from django_durable.engine.history import Entry
from django_durable.engine.hooks import StepStreams, StreamWriter
from django_durable.engine.passes import Pass
from django_durable.features.streams import statements, store
from django_durable.features.streams.writer import STREAMED, ChunkWriter
from django_durable.names import digest
from django_durable.runs.hooks import RunHooks
from django_durable.runs.leases import Snapshot
from django_durable.runs.truncation import Truncation


class StreamHooks(RunHooks):
    """Loads a stream's size with each claim, and updates the stream when the run's history is replaced or truncated."""

    run_columns = ("durable_chunks.run_id",)

    def claim_columns(self, sql: Dialect) -> Mapping[str, str]:
        return {STREAMED: statements.newest("total", "durable_runs.id")}

    def on_continue_as_new(self, run: Snapshot) -> None:
        store.end_history(run.run_id)

    def on_truncate(self, truncation: Truncation, now: int) -> None:
        store.withdraw(truncation.run.pk, truncation.kept)


class Streams(StepStreams):
    """Gives each attempt of a step its ChunkWriter."""

    def may_have_stream(self, current: Pass) -> bool:
        run = current.run
        # After a crash or a rewind, the previous pass may have written a chunk that the claim did not see.
        return run.feature_columns[STREAMED] is not None or bool(run.crashes or run.rewind_state)

    def open(self, current: Pass, entry: Entry, idempotency_key: str, *, in_transaction: bool) -> StreamWriter:
        # Readers see the step's id, so it is a digest that does not reveal the idempotency key.
        return ChunkWriter(current, entry, digest("stream", idempotency_key), in_transaction=in_transaction)


HOOKS = (StreamHooks(), Streams())
