"""Runs the steps of one pass in a worker, each once it has a slot."""

import contextvars
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import waiting
from django_durable.db import revoking
from django_durable.db.connections import is_postgres
from django_durable.engine import stacks, thread_sharing
from django_durable.engine.current_attempt import StepAttempt
from django_durable.engine.runner import Runner, SlotRequest, StepCall
from django_durable.runs.leases import Claim, Lease
from django_durable.runs.run_sql import FencedWrite, Row
from django_durable.waiting import Wakeup
from django_durable.worker.capacity import Capacity
from django_durable.worker.connection_pool import ConnectionPool, PooledConnection
from django_durable.worker.green_threads import AttemptGreenThread, ConnectedGreenThread, SharedThreads
from django_durable.worker.pass_connections import PassConnections, wait_for_slot
from django_durable.worker.running_passes import RunningPasses
from django_durable.worker.slots import Request, Share
from django_durable.worker.threads import Threads
from django_durable.worker.writer import Writer

# For this many seconds a pass keeps its connection between atomic steps, and on SQLite, where it would be reopened.
_KEEP_SECONDS = 0.05
# While steps take less than this many seconds, a step can expect a slot very soon.
_SHORT_WAIT = 0.1


@dataclass(slots=True)
class Services:
    """What all the passes of a worker share."""

    pool: ConnectionPool
    capacity: Capacity
    threads: Threads
    passes: RunningPasses
    writer: Writer
    was_told_to_stop: Callable[[], bool]
    stopping: bool = False
    # Async steps are waited for here. No workflow code runs here, so none can keep their results from being recorded.
    attempt_threads: SharedThreads = field(
        default_factory=lambda: SharedThreads("durable-async-steps", contextvars.Context())
    )


class PassSteps(Runner, ConnectedGreenThread):
    """The half of `WorkerPass` that deals with steps, slots and connections."""

    overlaps_steps = True
    does_jobs_meanwhile = True

    def __init__(self, claim: Claim, services: Services) -> None:
        ConnectedGreenThread.__init__(self, services.threads)
        self.claim = claim
        self.services = services
        capacity = services.capacity
        self._step_share = Share(capacity.steps, claim)
        self._async_share = Share(capacity.async_steps, claim)
        self._connection_share = Share(capacity.connections, claim)
        self._has_asked_for_slot = False
        self._running: set[StepAttempt] = set()
        self._renew_connections()

    @property
    def stopping(self) -> bool:
        return self.services.stopping or self.is_abandoned

    @property
    def has_quick_slots(self) -> bool:
        capacity = self.services.capacity
        return not capacity.steps.is_full or capacity.steps_take_under(_SHORT_WAIT)

    def keeps_trying(self, seconds: float) -> bool:
        return not self.services.stopping or super().keeps_trying(seconds)

    def was_told_to_stop(self) -> bool:
        return self.services.was_told_to_stop()

    def submit(self, lease: Lease, write: FencedWrite, rows: list[Row]) -> bool:
        return self.services.writer.submit(lease, write, rows)

    def vouches_for(self, lease: Lease) -> bool:
        return self.services.writer.vouches_for(lease)

    def in_thread(self, work: Callable[[], object]) -> None:
        caller = waiting.callers.get(threading.get_ident())
        if isinstance(caller, AttemptGreenThread):
            self._in_greenlet(caller.connections, work)
        else:
            self.services.threads.run(work)

    def _in_greenlet(self, connections: PassConnections, work: Callable[[], object]) -> None:
        self.services.attempt_threads.start(AttemptGreenThread(self.services.threads, connections, work))

    def _dispatch(
        self,
        attempt: StepAttempt,
        connections: PassConnections,
        context: contextvars.Context,
        work: Callable[[], object],
    ) -> None:
        """Have `work` run the attempt, with these connections and this context: in a greenlet if it only awaits."""

        def job() -> None:
            stacks.adopt(context)
            connections.install()
            work()

        if attempt.is_async and thread_sharing.may_share_for_steps():
            self._in_greenlet(connections, partial(context.run, job))
        else:
            self.services.threads.run(partial(context.run, job))

    # Steps.

    def around_attempt(self, claim: Claim, call: StepCall) -> AbstractContextManager[object]:
        return self.services.passes.activities.attempting(claim, call.name, call.path)

    def acquire_slot(self) -> bool:
        answered = Wakeup()
        request = self.services.capacity.steps.request(self._step_share, lambda _: answered.set())
        answered.wait()
        self.services.capacity.steps.keep(self._step_share)
        request.release()
        return request.is_granted

    def run_attempt(self, attempt: StepAttempt, wrappers: Sequence[BaseDatabaseWrapper]) -> bool:
        if attempt.is_async:
            self.between_steps(is_over=True)
        self.before_other_thread()
        ended = Wakeup()
        if not self.shares_thread:
            request = self._request(attempt, lambda _: ended.set())
            ended.wait()
            return self._run_if_allowed(attempt, request, self.connections)
        context = contextvars.copy_context()
        has_run = False

        def job(request: Request) -> None:
            nonlocal has_run
            has_run = self._run_if_allowed(attempt, request, self.connections)
            ended.set()

        self._request(
            attempt, lambda request: self._dispatch(attempt, self.connections, context, partial(job, request))
        )
        ended.wait()
        return has_run

    def _run_if_allowed(self, attempt: StepAttempt, request: Request, connections: PassConnections) -> bool:
        """Run the attempt if it has its slot, and if nothing has happened during the wait that forbids it."""
        is_allowed = request.is_granted and not self.stopping and attempt.is_still_allowed()
        if is_allowed:
            self._running.add(attempt)
            self._run(attempt, connections)
            # Another pass can use the connection during this one's commit. An atomic step has committed already.
            self.between_steps(is_over=connections.are_open and is_postgres() and not attempt.is_recorded)
            self._running.discard(attempt)
        request.release()
        return is_allowed

    def request_slot(self, attempt: StepAttempt, notify: Callable[[], object]) -> SlotRequest:
        self.between_steps(is_over=True)
        self.before_other_thread()
        return self._request(attempt, lambda _: notify())

    def _request(self, attempt: StepAttempt, notify: Callable[[Request], object]) -> Request:
        capacity = self.services.capacity
        if not attempt.is_async:
            self._has_asked_for_slot = True
            return capacity.steps.request(self._step_share, notify)
        capacity.note_hold(0)
        request = capacity.async_steps.request(self._async_share, notify)
        self.services.passes.announce_room()
        return request

    def start_attempt(
        self, attempt: StepAttempt, request: SlotRequest, context: contextvars.Context, then: Callable[[], object]
    ) -> None:
        connections = self.new_connections()

        def job() -> None:
            self._run(attempt, connections)
            connections.close()
            request.release()
            self._running.discard(attempt)
            then()

        self._running.add(attempt)
        self._dispatch(attempt, connections, context, job)

    def _run(self, attempt: StepAttempt, connections: PassConnections) -> None:
        with connections.borrowing(for_engine=False) if attempt.is_async else nullcontext():
            attempt.run(connections.wrappers)
        connections.close_others()

    def wait_for_steps(self) -> None:
        """Refuse the steps that wait for a slot, and block until the running ones have ended."""
        for share in (self._step_share, self._async_share):
            share.slots.refuse(share)
        while self._running:
            time.sleep(0.02)

    # Connections.

    def new_connections(self) -> PassConnections:
        return PassConnections(self.services.pool, self._connection_share)

    def _renew_connections(self) -> None:
        self.connections = PassConnections(self.services.pool, self._connection_share, self._before_connecting)
        self.connections.keeps_slot = True

    def _before_connecting(self, is_borrowed: bool) -> None:
        """Get the step slot that a pass keeps for as long as a connection of users' code is open."""
        share = self._step_share
        if not (is_borrowed or self.is_abandoned or share.kept_since is not None):
            request = None if share.in_use else wait_for_slot(share)
            share.slots.keep(share)
            if request:
                request.release()

    def between_steps(self, *, is_over: bool = False) -> None:
        share = self._step_share
        connections = self.connections
        if share.kept_since is None:
            return
        is_over = is_over or time.monotonic() - share.kept_since > _KEEP_SECONDS

        def is_wanted(each: PooledConnection) -> bool:
            # Django's pool is usually smaller than the number of passes, so no pass keeps one of its connections.
            if each.is_pooled:
                return True
            # In a thread of its own, a pass's middleware or workflow code may have set the session up for its steps.
            return self.shares_thread and is_over and each.is_replaceable

        connections.give_back(is_wanted)
        if connections.are_open:
            for each in connections.wrappers:
                each.note_inherited()
        else:
            share.slots.let_go(share)

    def between_queries(self, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        _owner_of(wrappers).give_back_if_borrowed()

    @contextmanager
    def around_helper(self) -> Iterator[None]:
        connections = self.new_connections()
        connections.install()
        try:
            yield
        finally:
            connections.close(reuses=False)

    def connections_to_lend(self, wrappers: Sequence[BaseDatabaseWrapper]) -> Sequence[BaseDatabaseWrapper]:
        return wrappers

    def after_losing_connections(self, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        lost = _owner_of(wrappers)
        lost.close(reuses=False)
        if lost is self.connections:
            self._renew_connections()
            self.connections.install()

    def around_workflow(self, wrappers: Sequence[Any]) -> AbstractContextManager[object]:
        stack = ExitStack()
        stack.callback(self._give_back_connections)
        return stack

    def _give_back_connections(self) -> None:
        self.connections.give_back()
        self.services.capacity.steps.let_go(self._step_share)

    def release_everything(self, *, reuses_wrappers: bool, revokes: bool = False) -> None:
        """Give back the pass's connections and slots. With `revokes`, a thread may still be using the connections."""
        for each in self.connections.wrappers if revokes else ():
            revoking.revoke(each)
        self.connections.close(reuses=reuses_wrappers)
        for share in (self._step_share, self._async_share, self._connection_share):
            if share.held or share.waiting:
                share.slots.release_all(share)
        if not self._has_asked_for_slot:
            self.services.capacity.note_hold(0)


def _owner_of(wrappers: Sequence[Any]) -> PassConnections:
    owner: PassConnections = wrappers[0].owner
    return owner
