"""Prints the worker's log, for a project whose LOGGING has no handler for it."""

import logging
import threading
import time
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from typing import TextIO

from django_durable import log

# Lines that follow one another within this many seconds are printed together.
_BURST = 0.01
# With more lines than this waiting, the stream is taken to be stuck, and the thread that logs waits for it.
_MAX_WAITING_LINES = 1000
# A pipe keeps a write of this size whole, so the lines of several processes do not mix.
_ATOMIC_WRITE_BYTES = 4096


class Printer(logging.Handler):
    """A log handler that prints bursts of lines together, from a thread of its own.

    If every pass took a lock and wrote for each line, the passes would spend nearly half their time on that. A warning,
    or a line that comes alone, is printed before the call returns.
    """

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._stream = stream
        self._encoding = stream.encoding or "utf-8"
        self._lines: deque[bytes] = deque()
        self._latest = 0.0
        self._wakeup: SimpleQueue[bool] = SimpleQueue()
        threading.Thread(target=self._flush_bursts, name="durable-printer", daemon=True).start()

    def handle(self, record: logging.LogRecord) -> bool:
        try:
            self._lines.append(f"{self.format(record)}\n".encode(self._encoding, "backslashreplace"))
            now = time.monotonic()
            is_alone = now > self._latest + _BURST
            self._latest = now
            if is_alone or record.levelno > logging.INFO or len(self._lines) > _MAX_WAITING_LINES:
                self.flush()
            elif self._wakeup.empty():
                self._wakeup.put(True)
        except Exception:
            self.handleError(record)
        return True

    def _flush_bursts(self) -> None:
        while self._wakeup.get():
            time.sleep(_BURST)
            # A stream that has failed is reported with the next line that comes alone.
            with suppress(OSError, ValueError):
                self.flush()

    def flush(self) -> None:
        assert self.lock
        with self.lock:
            while self._lines:
                piece = self._lines.popleft()
                while self._lines and len(piece) + len(self._lines[0]) <= _ATOMIC_WRITE_BYTES:
                    piece += self._lines.popleft()
                self._stream.write(piece.decode(self._encoding))
                self._stream.flush()

    def close(self) -> None:
        self._wakeup.put(False)
        with suppress(OSError, ValueError):
            self.flush()
        super().close()


log.printing_handlers.add(Printer)
