"""The threads that run passes."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from django.db import connections, reset_queries

from django_durable.db import faults
from django_durable.store.claims import Claim

# After this long unused, a connection may have been dropped, and is tested before a step relies on it.
_IDLE = 1.0


class Pool:
    """Threads are made as needed. The one that was busy last is used first, so few ever open a connection."""

    def __init__(self, work: Callable[[Claim], None], done: Callable[[Claim], None]) -> None:
        self._work = work
        self._done = done
        self._idle: list[SimpleQueue[Claim | None]] = []
        self._threads: list[tuple[threading.Thread, SimpleQueue[Claim | None]]] = []

    def run(self, claim: Claim) -> None:
        if self._idle:
            self._idle.pop().put(claim)
            return
        inbox: SimpleQueue[Claim | None] = SimpleQueue()
        inbox.put(claim)
        thread = threading.Thread(target=self._serve, args=[inbox], name=f"durable-{len(self._threads)}", daemon=True)
        self._threads.append((thread, inbox))
        thread.start()

    def close(self) -> None:
        for _, inbox in self._threads:
            inbox.put(None)
        for thread, _ in self._threads:
            thread.join()

    def _serve(self, inbox: "SimpleQueue[Claim | None]") -> None:
        last_used = time.monotonic()
        while claim := inbox.get():
            faults.recover(suspect_all=time.monotonic() - last_used > _IDLE)
            self._work(claim)
            faults.return_to_pool()
            reset_queries()
            last_used = time.monotonic()
            self._idle.append(inbox)
            self._done(claim)
            # Or the thread would keep the last run's history alive for as long as it is idle.
            del claim
        connections.close_all()
