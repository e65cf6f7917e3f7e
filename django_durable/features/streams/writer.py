"""Buffers the chunks that one attempt of a step emits, and writes them from a background thread."""

import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from django.db import Error, connections

from django_durable import bounds, conf, db
from django_durable.db import faults, sessions
from django_durable.engine.history import Entry
from django_durable.engine.journal import LeaseLost
from django_durable.engine.passes import Pass
from django_durable.errors import PayloadTooLargeError
from django_durable.features.streams import statements
from django_durable.features.streams.models import ChunkBatch
from django_durable.features.streams.store import BATCH_CHUNKS
from django_durable.payloads import to_plain_json
from django_durable.runs import claims
from django_durable.runs.run_sql import FencedWrite, Row

# Seconds between two writes. With the poller's own interval, a chunk reaches the page in under 100 ms.
_WRITE_INTERVAL = 0.04
# A batch is closed at this size, so that no write keeps other runs' checkpoints waiting.
_BATCH_BYTES = 128 * 1024
# The claim's column that has how many bytes the run's steps have emitted, or None if it has no stream.
# The pass's writers add to it.
STREAMED = "streamed_bytes"
# Guards the STREAMED count, which the branches of a run share.
_streamed_lock = threading.Lock()


class ChunkWriter:
    """Stores the chunks of one attempt, in batches.

    Inside a transaction, as in the test kit, no other thread could see the run. There is then no background thread, and
    `close` writes everything.
    """

    def __init__(self, current: Pass, entry: Entry, step: str, *, in_transaction: bool) -> None:
        self._pass = current
        self._step_columns = {"step": step, "name": entry.name, "path": entry.call_path}
        self._in_transaction = in_transaction
        self._lock = threading.Lock()
        self._buffer: deque[str] = deque()
        self._wakeup = threading.Event()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._number = 0
        self._bytes = 0
        self._needs_reset = False
        self._failure: BaseException | None = None

    def take_over(self) -> None:
        """Withdraw what an earlier attempt emitted, and continue its numbering. Called before the step's code runs."""
        with sessions.for_engine(db.connection()):
            last = statements.last_of_step(step=self._step_columns["step"])
        for number, kind in last:
            self._number = number
            self._needs_reset = kind == ChunkBatch.DATA
        if self._needs_reset:
            self._wake_thread()

    def replace(self, stream_id: str) -> None:
        """Emit under this id instead of the step's own, and withdraw what was emitted under it."""
        has_own_chunks = self._number or self._bytes
        if not has_own_chunks:
            self._step_columns["step"] = stream_id
            if self._pass.run.feature_columns[STREAMED] is not None:
                self.take_over()

    def emit(self, chunk: Any) -> None:
        """Add a chunk to the buffer. This makes no query, and can be called from any thread."""
        name = self._step_columns["name"]
        text = to_plain_json(chunk, f'A chunk of step "{name}"')
        with self._lock:
            if self._closed.is_set() or self._failure:
                return
            if self._bytes + len(text) + 1 > bounds.STREAM_BYTES:
                raise PayloadTooLargeError(
                    f'Step "{name}" has emitted more than the {bounds.STREAM_BYTES // 2**20} MiB that a stream holds. '
                    "Emit less, or save the output elsewhere and emit a reference to it."
                )
            self._bytes += len(text) + 1
            self._buffer.append(text)
            self._wake_thread()

    def close(self) -> None:
        """Return once every chunk is stored. Later chunks, as from a thread that overran its timeout, are dropped."""
        with self._lock:
            self._closed.set()
            self._wakeup.set()
        if self._thread:
            self._thread.join()
        elif self._buffer or self._needs_reset:
            with sessions.for_engine(db.connection()):
                self._flush()
                self._trim()
        if self._failure:
            raise self._failure

    def _wake_thread(self) -> None:
        """Wake the background thread, starting it first if it is needed."""
        if not (self._thread or self._in_transaction):
            thread = threading.Thread(target=self._serve, name="durable-stream", daemon=True)
            thread.start()
            self._thread = thread
        if not self._wakeup.is_set():
            self._wakeup.set()

    def _serve(self) -> None:
        """Write the buffer until the writer is closed. This is the body of the thread; `close` raises its error."""
        try:
            while not self._closed.is_set():
                self._wakeup.wait()
                with self._lock:
                    self._wakeup.clear()
                self._flush()
                self._keep_lease()
                self._closed.wait(_WRITE_INTERVAL)
            self._flush()
            self._trim()
        except BaseException as error:
            self._failure = error
        finally:
            connections.close_all()

    def _flush(self) -> None:
        """Write any pending reset, and the chunks that are buffered now.

        Chunks that arrive meanwhile wait for the next flush. Otherwise a busy step would leave no pause between writes.
        """
        if self._needs_reset:
            self._append(ChunkBatch.RESET, ["null"])
            self._needs_reset = False
        remaining = len(self._buffer)
        while remaining:
            texts: list[str] = []
            size = 0
            while len(texts) < min(remaining, BATCH_CHUNKS) and size < _BATCH_BYTES:
                texts.append(self._buffer.popleft())
                size += len(texts[-1])
            remaining -= len(texts)
            self._append(ChunkBatch.DATA, texts)

    def _append(self, kind: str, texts: list[str]) -> None:
        """Write one batch, and retry until it is stored. Raise LeaseLost if it cannot be."""
        current = self._pass
        data = f"[{','.join(texts)}]"
        with _streamed_lock:
            total = (current.run.feature_columns[STREAMED] or 0) + len(data) - 1
            current.run.feature_columns[STREAMED] = total
        self._number += 1
        row = {**self._step_columns, "number": self._number, "kind": kind, "data": data, "total": total}
        lease = current.claim.lease
        since = time.monotonic()
        failing_since = None
        while not (written := self._write(statements.append, row)):
            now = time.monotonic()
            # Another transaction's lock on the run is not a failure. Wait for it, unless the runner is stopping.
            is_failing = written is None or current.runner.stopping
            failing_since = (failing_since or now) if is_failing else None
            gives_up = failing_since and not current.runner.keeps_trying(now - failing_since)
            if gives_up or self._in_transaction or current.journal.is_cancelled(undoing=True):
                # No checkpoint may follow text with a gap in it. The run is taken over, as after a crash.
                raise LeaseLost
            if self._closed.is_set():
                lease.stalled_since = since
            time.sleep(min(0.002 + (now - since) / 4, 0.25))
            if lease.stalled_since == since:
                lease.stalled_since = None

    def _write(self, write: FencedWrite, row: Row) -> bool | None:
        """Try a fenced write once. Return whether it was made, or None if the database failed."""
        lease = self._pass.claim.lease
        try:
            return self._pass.runner.submit(lease, write, [{**lease.fence(), **row}])
        except Error as error:
            if self._in_transaction:
                raise
            faults.recover(error)
            return None

    def _keep_lease(self) -> None:
        """Renew the lease if half of it has passed.

        The heartbeat of `tick()` skips a locked run, and this thread locks the run again and again.
        """
        lease = self._pass.claim.lease
        if time.monotonic() - lease.renewed_at > conf.get().lease.total_seconds() / 2:
            with suppress(Error):
                claims.renew([lease])

    def _trim(self) -> None:
        """Delete the oldest batches if the stream is over its size limit.

        If this write is not made, the next attempt that emits makes up for it.
        """
        streamed = self._pass.run.feature_columns[STREAMED] or 0
        excess = streamed - bounds.STREAM_BYTES
        if excess > 0:
            self._write(statements.trim, {"beyond": excess})
