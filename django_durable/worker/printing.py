"""The worker's log, for a project whose LOGGING has no place for it."""

import logging
import threading
import time
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from typing import TextIO

# Lines that follow one another within this many seconds are printed together.
_BURST = 0.01
# Past this many, the stream is stuck, and whoever logs waits for it.
_HELD = 1000
# A pipe keeps a write of this size whole, so the lines of several processes do not mix.
_WHOLE = 4096


class Printer(logging.Handler):
    """Passes that each took a lock and wrote for every line would spend nearly half their time handing those over.

    A warning, and a line that comes alone, is out before the call returns.
    """

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._stream, self._encoding = stream, stream.encoding or "utf-8"
        self._lines: deque[bytes] = deque()
        self._latest = 0.0
        self._wakeup: SimpleQueue[bool] = SimpleQueue()
        threading.Thread(target=self._follow, name="durable-printer", daemon=True).start()

    def handle(self, record: logging.LogRecord) -> bool:
        try:
            self._lines.append(f"{self.format(record)}\n".encode(self._encoding, "backslashreplace"))
            now = time.monotonic()
            is_alone, self._latest = now > self._latest + _BURST, now
            if is_alone or record.levelno > logging.INFO or len(self._lines) > _HELD:
                self.flush()
            elif self._wakeup.empty():
                self._wakeup.put(True)
        except Exception:
            self.handleError(record)
        return True

    def _follow(self) -> None:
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
                while self._lines and len(piece) + len(self._lines[0]) <= _WHOLE:
                    piece += self._lines.popleft()
                self._stream.write(piece.decode(self._encoding))
                self._stream.flush()

    def close(self) -> None:
        self._wakeup.put(False)
        with suppress(OSError, ValueError):
            self.flush()
        super().close()
