"""One pass in a worker: the thread that it runs on, and how its steps and queries get to other threads."""

import contextvars
import ctypes
import gc
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django_durable import log, waiting
from django_durable.definition import registry
from django_durable.engine import abandoning, execution, outcomes, thread_sharing
from django_durable.engine.outcomes import Outcome, WorkflowSuspended
from django_durable.engine.passes import Pass
from django_durable.errors import type_and_message
from django_durable.runs.leases import Claim, Snapshot
from django_durable.waiting import Wakeup
from django_durable.worker.green_threads import SharedThreads
from django_durable.worker.pass_cache import CachedPass
from django_durable.worker.pass_steps import PassSteps, Services

# After a pass that held this many bytes, memory is handed back to the system.
_LARGE_PASS_BYTES = 16 * 2**20
_NEEDS_OWN_THREAD = Outcome("is replayed in a thread of its own, which its code needs", status="pending", due_in=0)
_MOVED = Outcome("is replayed, since another run's code has taken its thread", status="pending", due_in=0)


class WorkerPass(PassSteps):
    """The `Runner` of one pass, which is a greenlet on a workflow thread or else has a thread of its own."""

    caches_passes = True

    def __init__(self, claim: Claim, services: Services, placement: "Placement") -> None:
        super().__init__(claim, services)
        self._placement = placement
        self.current: Pass | None = None
        self.ident = 0
        self._cached: CachedPass | None = None
        # Acquired by whichever comes first, the pass's own end or `abandon`, and never released.
        self._end_lock = threading.Lock()

    def run(self) -> None:
        """Run the pass, log any error that escapes it, and give back all that it holds."""
        self.ident = threading.get_ident()
        try:
            if execution.run_pass(self.claim, self, self.connections.wrappers) > _LARGE_PASS_BYTES:
                self.current = None
                self.call_blocking(_return_memory)
        except BaseException as error:
            if not self.is_abandoned:
                self._report(error)
        with suppress(WorkflowSuspended):
            self._give_back_connections()
        self.current = None
        if self._end_lock.acquire(False):
            self._leave(reuses_wrappers=True)

    def run_in_own_thread(self) -> None:
        self.shares_thread = False
        self.connections.install()
        waiting.callers[threading.get_ident()] = self
        try:
            self.run()
        finally:
            del waiting.callers[threading.get_ident()]

    def _report(self, error: BaseException) -> None:
        reason = type_and_message(error)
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
        self.note_cannot_share()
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
        return cached.resumes

    # What `waiting` and the workflow thread call.

    @property
    def runs_no_more_code(self) -> bool:
        return self.is_abandoned or (self.current is not None and self.current.outcome is not None)

    def note_cannot_share(self) -> None:
        self._placement.give_own_threads(self.claim.run)

    def move(self, parked: Wakeup | None) -> None:
        if parked is None:
            self._placement.place(self)
        else:
            self.abandon(_MOVED, then=partial(self.schedule, parked))

    def abandon(self, outcome: Outcome, then: Callable[[], object]) -> None:
        """End the pass from another thread, since its own cannot go on. Its steps in flight finish and are recorded."""
        if not self._end_lock.acquire(False):
            then()
            return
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
            with spare.borrowing(for_engine=True):
                if outcome:
                    abandoning.end(current or Pass(self.claim, self, spare.wrappers), outcome)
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
        self.shared_threads = SharedThreads("durable-workflows", self.context)
        self.in_own_threads: set[WorkerPass] = set()
        # By a workflow's name and version.
        self._may_share: dict[tuple[str, int], bool] = {}

    def start(self, claim: Claim) -> None:
        """Resume the run's cached pass if that can continue, or else start a new pass."""
        self._services.capacity.note_claimed(claim.run.run_id)
        if not self._services.passes.enter(claim):
            self.place(WorkerPass(claim, self._services, self))

    def place(self, new: WorkerPass) -> None:
        if self._shares_thread(new.claim.run):
            self.shared_threads.start(new)
        else:
            self.in_own_threads.add(new)
            self._services.threads.run(partial(self.context.copy().run, new.run_in_own_thread))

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
        self.shared_threads.close()
        self._services.attempt_threads.close()


def _return_memory() -> None:
    gc.collect()
    # glibc keeps what each thread has freed, for good. Other allocators have no such call, and need none.
    with suppress(AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
