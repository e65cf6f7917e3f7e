"""What lets code that runs as a greenlet wait, and hand its queries to other threads. See `waiting.py`."""

import contextvars
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from django_durable.engine import stacks
from django_durable.engine.outcomes import WorkflowSuspended
from django_durable.waiting import Wakeup
from django_durable.worker.pass_connections import PassConnections
from django_durable.worker.threads import Threads
from django_durable.worker.workflow_thread import GreenThread, WorkflowThread

T = TypeVar("T")


class ConnectedGreenThread(GreenThread):
    """The base of a pass and of an async step's attempt."""

    connections: PassConnections

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self.shares_thread = True

    def before_resuming(self) -> None:
        self.connections.install()

    def park(self, wakeup: Wakeup, seconds: float | None) -> None:
        self.thread.park(self, wakeup, seconds)
        if self.is_abandoned:
            raise WorkflowSuspended

    def schedule(self, wakeup: Wakeup) -> None:
        self.thread.schedule(self, wakeup)

    def before_other_thread(self) -> None:
        """Yield if a thread-local has been set, since another thread would not see it. A pass is then replayed."""
        if self.shares_thread and not self.runs_no_more_code and self.thread.has_thread_locals():
            Wakeup().wait(0)

    def call_blocking(self, work: Callable[[], T]) -> T:
        if self.is_abandoned:
            raise WorkflowSuspended
        connections = self.connections
        if not self.shares_thread:
            with connections.borrowing(for_engine=True):
                return work()
        self.before_other_thread()
        context = contextvars.copy_context()
        ended = Wakeup()
        results: list[T] = []
        errors: list[BaseException] = []

        def job() -> None:
            try:
                stacks.adopt(context)
                connections.install()
                with connections.borrowing(for_engine=True):
                    results.append(work())
            except BaseException as error:
                errors.append(error)
            ended.set()

        self._threads.run(partial(context.run, job))
        ended.wait()
        if errors:
            raise errors.pop()
        return results.pop()


class AttemptGreenThread(ConnectedGreenThread):
    """A greenlet that waits for an async step, so that the step holds no thread."""

    def __init__(self, threads: Threads, connections: PassConnections, work: Callable[[], object]) -> None:
        super().__init__(threads)
        self.connections = connections
        self._work = work

    def run(self) -> None:
        self._work()


class SharedThreads:
    """A workflow thread, which is replaced whenever it has been retired, and the retired ones that still have work."""

    def __init__(self, name: str, context: contextvars.Context) -> None:
        self.all: list[WorkflowThread] = []
        self._name = name
        self._context = context
        self._lock = threading.Lock()

    def start(self, member: GreenThread) -> None:
        with self._lock:
            while not (self.all and self.all[-1].admit(member)):
                self.all = [*(each for each in self.all if each.members), WorkflowThread(self._name, self._context)]

    def close(self) -> None:
        for each in self.all:
            each.retire()
