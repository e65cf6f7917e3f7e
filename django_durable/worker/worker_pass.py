"""One pass in a worker: the thread that it runs on, and how its steps and queries get to other threads."""

import contextvars
import ctypes
import gc
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from django_durable import log, waiting
from django_durable.definition import registry
from django_durable.engine import execution, outcomes, stacks, thread_sharing
from django_durable.engine.outcomes import Outcome
from django_durable.engine.passes import Pass
from django_durable.errors import first_line, message_of
from django_durable.runs.leases import Claim, Snapshot
from django_durable.waiting import Wakeup
from django_durable.worker.pass_cache import CachedPass
from django_durable.worker.pass_steps import PassSteps, Services
from django_durable.worker.workflow_thread import WorkflowThread

T = TypeVar("T")

# After a pass that held this many bytes, memory is handed back to the system.
_LARGE = 16 * 2**20
_NEEDS_OWN_THREAD = Outcome("is replayed in a thread of its own, which its code needs", status="pending", due_in=0)
_MOVED = Outcome("is replayed, since another run's code has taken its thread", status="pending", due_in=0)


class WorkerPass(PassSteps):
    """The `Runner` of one pass, which is a greenlet on a workflow thread or else has a thread of its own."""

    caches_passes = True

    def __init__(self, claim: Claim, services: Services, placement: "Placement") -> None:
        super().__init__(claim, services)
        self._placement = placement
        self.current: Pass | None = None
        self.thread: WorkflowThread | None = None
        self.ident = 0
        self._cached: CachedPass | None = None

    def run(self) -> None:
        """Run the pass, log any error that escapes it, and give back all that it holds."""
        self.ident = threading.get_ident()
        try:
            if execution.run_pass(self.claim, self, self.connections.wrappers) > _LARGE:
                self.current = None
                self.call_blocking(_return_memory)
        except BaseException as error:
            self._report(error)
        self.current = None
        self._give_back_connections()
        if not self.is_abandoned:
            self._leave(reuses_wrappers=True)

    def run_in_own_thread(self) -> None:
        self.shares_thread = False
        self.connections.install()
        waiting.hosts[threading.get_ident()] = self
        try:
            self.run()
        finally:
            del waiting.hosts[threading.get_ident()]

    def _report(self, error: BaseException) -> None:
        reason = f"{type(error).__name__}: {first_line(message_of(error))}"
        # A log handler may raise too.
        with suppress(BaseException):
            log.event(self.claim.run, "was cut short, and will be taken over: %s", reason, level=logging.ERROR)

    def _leave(self, *, reuses_wrappers: bool) -> None:
        self.release_everything(reuses_wrappers=reuses_wrappers)
        self._placement.forget(self)
        self.services.passes.leave(self.claim)

    # What the engine calls.

    def note_pass(self, current: Any) -> None:
        self.current = current

    def require_own_thread(self) -> None:
        if not self.shares_thread:
            return
        self.note_thread_local()
        import os
        import traceback

        os.environ.get("DEV24") and open("/tmp/moves.log", "a").write(
            "".join(traceback.format_stack(limit=22)) + "=====\n"
        )
        current = self.current
        if current and not current.outcome:
            current.stop(_NEEDS_OWN_THREAD)

    def cache_pass(self, claim: Claim, size: int, fits: Callable[[Snapshot], bool]) -> bool:
        self._give_back_connections()
        cached = CachedPass(claim, size, fits, has_thread=not self.shares_thread)
        if self.is_abandoned or not self.services.passes.suspend(cached):
            return False
        self._cached = cached
        cached.woken.wait()
        self._cached = None
        return cached.resumes and not self.is_abandoned

    # What `waiting` and the workflow thread call.

    def park(self, wakeup: Wakeup, seconds: float | None) -> None:
        assert self.thread
        self.thread.park(self, wakeup, seconds)

    def schedule(self, wakeup: Wakeup) -> None:
        assert self.thread
        self.thread.schedule(self, wakeup)

    def call_blocking(self, work: Callable[[], T]) -> T:
        connections = self.connections
        if not self.shares_thread:
            with connections.borrowing():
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
                with connections.borrowing():
                    results.append(work())
            except BaseException as error:
                errors.append(error)
            ended.set()

        self.services.threads.run(partial(context.run, job))
        ended.wait()
        if errors:
            raise errors.pop()
        return results.pop()

    def before_other_thread(self) -> None:
        # The work would not see a thread-local that workflow code has set for it. Yielding has the run replayed.
        if self.shares_thread and self.thread and not self.runs_no_more_code and self.thread.has_thread_locals():
            waiting.sleep(0)

    def before_turn(self) -> None:
        self.connections.install()

    @property
    def runs_no_more_code(self) -> bool:
        return self.is_abandoned or (self.current is not None and self.current.outcome is not None)

    def note_thread_local(self) -> None:
        self._placement.give_own_threads(self.claim.run)

    def move(self, parked: Wakeup | None) -> None:
        if parked is None:
            self._placement.place(self)
        else:
            self.abandon(_MOVED, then=partial(self.schedule, parked))

    def abandon(self, outcome: Outcome, then: Callable[[], object]) -> None:
        """End the pass from another thread, since its own cannot go on. Its steps in flight finish and are recorded."""
        self.is_abandoned = True
        current = self.current
        if current:
            current.outcome = outcomes.REPLAYED
        is_evicted = self._cached is not None and not self._cached.resumes
        job = partial(self._end_elsewhere, current, None if is_evicted else outcome, then)
        self.services.threads.run(partial(self._placement.context.copy().run, job))

    def _end_elsewhere(self, current: Pass | None, outcome: Outcome | None, then: Callable[[], object]) -> None:
        self.wait_for_steps()
        spare = self.new_connections()
        try:
            self.release_everything(reuses_wrappers=False, revokes=True)
            spare.install()
            with spare.borrowing():
                if outcome:
                    execution.end_abandoned(current or Pass(self.claim, self, spare.wrappers), outcome)
        except BaseException as error:
            self._report(error)
        spare.close(reuses=False)
        self._leave(reuses_wrappers=False)
        then()


class Placement:
    """Starts each pass on the workflow thread, or in a thread of its own if it cannot share one."""

    def __init__(self, services: Services) -> None:
        self._services = services
        # Each pass gets a copy.
        self.context = contextvars.copy_context()
        # The last one takes the new passes.
        self.threads: list[WorkflowThread] = []
        self.in_own_threads: set[WorkerPass] = set()
        # By a workflow's name and version.
        self._may_share: dict[tuple[str, int], bool] = {}
        self._lock = threading.Lock()

    def start(self, claim: Claim) -> None:
        """Resume the run's cached pass if that can continue, or else start a new pass."""
        self._services.capacity.note_claimed(claim.run.run_id)
        if not self._services.passes.enter(claim):
            self.place(WorkerPass(claim, self._services, self))

    def place(self, new: WorkerPass) -> None:
        if not self._shares_thread(new.claim.run):
            self.in_own_threads.add(new)
            self._services.threads.run(partial(self.context.copy().run, new.run_in_own_thread))
            return
        with self._lock:
            new.thread = self.threads[-1] if self.threads else None
            while not (new.thread and new.thread.admit(new)):
                new.thread = WorkflowThread(self.context)
                self.threads = [*(each for each in self.threads if each.guests), new.thread]

    def _shares_thread(self, run: Snapshot) -> bool:
        key = run.workflow, run.version
        if key not in self._may_share:
            self._may_share[key] = thread_sharing.may_share(registry.workflows[key])
        # Older runs are not guarded, so their code may query.
        return run.has_format_3_rules and self._may_share[key]

    def give_own_threads(self, run: Snapshot) -> None:
        """From now on, give each pass of this run's workflow a thread of its own."""
        self._may_share[run.workflow, run.version] = False

    def forget(self, ended: WorkerPass) -> None:
        self.in_own_threads.discard(ended)

    def close(self) -> None:
        for each in self.threads:
            each.retire()


def _return_memory() -> None:
    gc.collect()
    # glibc keeps what each thread has freed, for good. Other allocators have no such call, and need none.
    with suppress(AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
