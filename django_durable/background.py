"""Does work for a thread that must neither wait for it nor fail with it."""

import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from django.db import Error, connections

from django_durable import redaction


class Background:
    """Calls functions in order, in a thread that starts with the first of them. Only one thread may use it."""

    def __init__(self, name: str) -> None:
        self._backlog: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def add(self, work: Callable[[], object]) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._backlog.put(work)

    def close(self, seconds: float) -> None:
        """Wait at most this long for the work that is left."""
        if self._thread.ident is not None:
            self._backlog.put(None)
            self._thread.join(seconds)

    def _run(self) -> None:
        while work := self._backlog.get():
            try:
                work()
            except Exception:
                with suppress(OSError, ValueError):
                    sys.stderr.write(redaction.for_log(traceback.format_exc()))
            if self._backlog.empty():
                # The next work may be hours away, so keep no connection that this work has opened.
                with suppress(Error):
                    connections.close_all()
