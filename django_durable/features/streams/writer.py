"""What one attempt of a step emits. It is buffered here, and a thread of its own writes it."""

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

# Between two writes. With a reader's own pause, it keeps a chunk's way to the page under 100 ms.
_PAUSE = 0.04
# A batch is closed at this size, so that no write keeps other runs' checkpoints waiting.
_BATCH_BYTES = 128 * 1024
# The claim's column that has how many bytes the run's steps have emitted, or None if it has no stream.
# The pass's writers add to it.
STREAMED = "streamed_bytes"
# For that count, which the branches of a run share.
_counting = threading.Lock()


class ChunkWriter:
    """Within a transaction, as in the test kit, no other thread could see the run. All is then written by `close`."""

    def __init__(self, current: Pass, entry: Entry, step: str, *, in_transaction: bool) -> None:
        self._pass = current
        self._about = {"step": step, "name": entry.name, "path": str(entry.path or entry.position)}
        self._in_transaction = in_transaction
        self._lock = threading.Lock()
        self._waiting: deque[str] = deque()
        self._wakeup, self._closed = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._number = self._bytes = 0
        self._owes_reset = False
        self._failure: BaseException | None = None

    def take_over(self) -> None:
        """Before the step's code runs: withdraw what an earlier attempt emitted."""
        with sessions.for_engine(db.connection()):
            last = statements.last_of_step(step=self._about["step"])
        for number, kind in last:
            self._number, self._owes_reset = number, kind == ChunkBatch.DATA
        if self._owes_reset:
            self._ring()

    def emit(self, chunk: Any) -> None:
        """From any thread. It makes no query."""
        name = self._about["name"]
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
            self._waiting.append(text)
            self._ring()

    def close(self) -> None:
        """Returns once every chunk is stored. Later ones, as from a thread that overran its timeout, are dropped."""
        with self._lock:
            self._closed.set()
            self._wakeup.set()
        if self._thread:
            self._thread.join()
        elif self._waiting or self._owes_reset:
            with sessions.for_engine(db.connection()):
                self._flush()
                self._trim()
        if self._failure:
            raise self._failure

    def _ring(self) -> None:
        if not (self._thread or self._in_transaction):
            thread = threading.Thread(target=self._serve, name="durable-stream", daemon=True)
            thread.start()
            self._thread = thread
        if not self._wakeup.is_set():
            self._wakeup.set()

    def _serve(self) -> None:
        try:
            while not self._closed.is_set():
                self._wakeup.wait()
                with self._lock:
                    self._wakeup.clear()
                self._flush()
                self._keep_lease()
                self._closed.wait(_PAUSE)
            self._flush()
            self._trim()
        except BaseException as error:
            self._failure = error
        finally:
            connections.close_all()

    def _flush(self) -> None:
        """Write what is waiting now. What comes meanwhile waits for the next time, or there would be no pause."""
        if self._owes_reset:
            self._append(ChunkBatch.RESET, ["null"])
            self._owes_reset = False
        left = len(self._waiting)
        while left:
            texts, size = list[str](), 0
            while len(texts) < min(left, BATCH_CHUNKS) and size < _BATCH_BYTES:
                texts.append(self._waiting.popleft())
                size += len(texts[-1])
            left -= len(texts)
            self._append(ChunkBatch.DATA, texts)

    def _append(self, kind: str, texts: list[str]) -> None:
        current, data = self._pass, f"[{','.join(texts)}]"
        with _counting:
            total = (current.run.feature_columns[STREAMED] or 0) + len(data) - 1
            current.run.feature_columns[STREAMED] = total
        self._number += 1
        row = {**self._about, "number": self._number, "kind": kind, "data": data, "total": total}
        lease, since, failing_since = current.claim.lease, time.monotonic(), None
        while not (made := self._write(statements.append, row)):
            now = time.monotonic()
            # Someone's open transaction on the run is no fault, and only a stop is reason not to outwait it.
            failing_since = (failing_since or now) if made is None or current.runner.stopping else None
            is_hopeless = failing_since and not current.runner.keeps_trying(now - failing_since)
            if is_hopeless or self._in_transaction or current.journal.is_cancelled(undoing=True):
                # No checkpoint may follow text with a gap in it. The run is taken over, as after a crash.
                raise LeaseLost
            if self._closed.is_set():
                lease.stalled_since = since
            time.sleep(min(0.002 + (now - since) / 4, 0.25))
            if lease.stalled_since == since:
                lease.stalled_since = None

    def _write(self, write: FencedWrite, row: Row) -> bool | None:
        """None if the database failed."""
        lease = self._pass.claim.lease
        try:
            return self._pass.runner.submit(lease, write, [{**lease.fence(), **row}])
        except Error as error:
            if self._in_transaction:
                raise
            faults.recover(error)
            return None

    def _keep_lease(self) -> None:
        """The heartbeat of `tick()` passes a locked run by, and this thread locks it again and again."""
        lease = self._pass.claim.lease
        if time.monotonic() - lease.renewed_at > conf.get().lease.total_seconds() / 2:
            with suppress(Error):
                claims.renew([lease])

    def _trim(self) -> None:
        """If this write is not made, the next attempt that emits makes up for it."""
        if (beyond := (self._pass.run.feature_columns[STREAMED] or 0) - bounds.STREAM_BYTES) > 0:
            self._write(statements.trim, {"beyond": beyond})
