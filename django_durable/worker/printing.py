"""Prints the worker's log, for a project whose LOGGING has no handler for it."""

import logging
import threading
import time
from collections import deque
from contextlib import suppress
from functools import lru_cache
from queue import SimpleQueue
from typing import TextIO

from django_durable import log

# Lines that follow one another within this many seconds are printed together.
_BURST = 0.01
# With more lines than this waiting, the stream is taken to be stuck, and the thread that logs waits for it.
_MAX_WAITING_LINES = 1000
# A pipe keeps a write of this size whole, so the lines of several processes do not mix.
_ATOMIC_WRITE_BYTES = 4096


class Printer(log.OwnHandler):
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
            self._add(self.format(record), is_urgent=record.levelno > logging.INFO)
        except Exception:
            self.handleError(record)
        return True

    def print_info(self, message: str) -> None:
        second, milliseconds = divmod(time.time_ns() // 10**6, 1000)
        # A stream that has failed is reported with the next warning.
        with suppress(OSError, ValueError):
            self._add(f"{_date_and_time(second)},{milliseconds:03d} INFO {message}", is_urgent=False)

    def _add(self, line: str, *, is_urgent: bool) -> None:
        self._lines.append(f"{line}\n".encode(self._encoding, "backslashreplace"))
        now = time.monotonic()
        is_alone = now > self._latest + _BURST
        self._latest = now
        if is_alone or is_urgent or len(self._lines) > _MAX_WAITING_LINES:
            self.flush()
        elif self._wakeup.empty():
            self._wakeup.put(True)

    def _flush_bursts(self) -> None:
        while self._wakeup.get():
            time.sleep(_BURST)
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


@lru_cache(maxsize=1)
def _date_and_time(second: int) -> str:
    return time.strftime(logging.Formatter.default_time_format, time.localtime(second))
