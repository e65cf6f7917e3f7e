"""Threads for users' code. They are made as needed, and used again only if that code has left nothing in them."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from asgiref.sync import SyncToAsync
from django.db import connections

from django_durable.engine import stacks
from django_durable.worker.thread_local_check import ThreadLocalCheck

# The work, and what to do once its thread is free again.
_Job = tuple[Callable[[], object], Callable[[], object]]


class Threads:
    def __init__(self, name: str) -> None:
        self._name = name
        self._idle: list[SimpleQueue[_Job | None]] = []

    def run(self, work: Callable[[], object], then: Callable[[], object]) -> None:
        """Call `work` and then `then`, in an idle thread or a new one. Neither may raise."""
        try:
            self._idle.pop().put((work, then))
        except IndexError:
            inbox: SimpleQueue[_Job | None] = SimpleQueue()
            inbox.put((work, then))
            threading.Thread(target=self._serve, args=[inbox], name=self._name, daemon=True).start()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().put(None)

    def _serve(self, inbox: "SimpleQueue[_Job | None]") -> None:
        """Run jobs until the pool is closed, or a job leaves something in this thread."""
        # Touch these two thread-locals first, so that the check ignores them. The jobs reset them themselves.
        connections.all(initialized_only=True), vars(SyncToAsync.threadlocal)
        check = ThreadLocalCheck()
        is_clean = True
        with stacks.reused():
            while is_clean and (job := inbox.get()):
                job[0]()
                is_clean = not check.is_found()
                if is_clean:
                    self._idle.append(inbox)
                job[1]()
                # Otherwise the thread would keep the last run's history alive for as long as it is idle.
                del job
