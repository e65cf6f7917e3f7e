"""Schedules the concurrent calls of one pass, for both sync branches and async tasks.

Workflow code runs until every branch is blocked in a call. Only then is one outcome delivered to it, and so on. So
everything that the workflow does follows from the order of the outcomes, which is recorded in each checkpoint's `seen`.

No new work begins until every recorded outcome has been delivered, and no signal is taken while an outcome waits to be
delivered. So the loser of a race is always cancelled before it could take a signal, even after a crash.
"""

import contextvars
import heapq
import json
from asyncio import _get_running_loop
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from django_durable import bounds, hooks, waiting
from django_durable.engine import outcomes, pass_cache, stacks
from django_durable.engine.call_paths import Branch
from django_durable.engine.current_attempt import StepAttempt
from django_durable.engine.history import NEW, Entry
from django_durable.engine.hooks import LimitGates, PassHooks
from django_durable.engine.outcomes import BranchCancelled, WorkflowSuspended
from django_durable.engine.passes import Pass
from django_durable.engine.sequential_mode import SequentialMode
from django_durable.errors import ConfigError
from django_durable.features.branches import cleanup
from django_durable.features.branches.branch_steps import BranchSteps
from django_durable.features.branches.fibers import Fiber
from django_durable.features.branches.paused_calls import PausedCall, PausedCalls
from django_durable.runs.checkpoint_model import OPEN, SETTLED
from django_durable.signals import waiters


class BranchScheduler(SequentialMode):
    """The mode of a pass that has branches. A call blocks only its own fiber, and `run` picks the next to resume."""

    current: Pass
    in_branches = True

    def __init__(self, current: Pass, origin: int | None = None) -> None:
        """With an `origin`, `seen` doubles as a clock: it is at least the microseconds since that time."""
        super().__init__(current)
        # Workflow code that can run.
        self.ready: deque[Callable[[], object]] = deque()
        self.open_branches = 0
        # The `seen` of the latest outcome that was delivered.
        self.seen = 0
        self.fiber: Fiber | None = None
        # Playwright, for one, leaves a loop running in the thread of a test.
        self.outer_loop = _get_running_loop()
        self._origin = origin
        self._blocked: dict[Fiber, None] = {}
        # A heap, by `seen`, of the calls whose outcome is committed and not delivered yet.
        self._settled: list[tuple[int, int, Fiber]] = []
        # The calls that have new work to do.
        self._working: deque[Fiber] = deque()
        # The calls whose checkpoint is waiting to be committed.
        self._writes: list[tuple[Fiber, Entry, int]] = []
        self._pauses = PausedCalls(current)
        self._steps = BranchSteps(current)
        self._listeners: dict[str, Fiber] = {}
        # Since the latest new outcome, the workflow has met something that an earlier pass recorded.
        self._is_replayed = False
        # This pass has delivered an outcome that was not replayed.
        self._has_new_outcome = False
        # Some call is blocked for the rest of the pass, because this pass may not do its work.
        self._has_held_calls = False
        self._is_unwinding = False
        # A paused call has just gone ahead of queued steps, so the steps go next.
        self._steps_go_next = False

    # The methods that groups and the event loop use.

    @contextmanager
    def as_mode(self, then: Callable[[], None] | None = None) -> Iterator[None]:
        """Make this the pass's mode within the block. However it ends, no fiber is open when `then` is called."""
        current = self.current
        mode = current.mode
        branch = current.branch
        current.mode = self
        with stacks.reused():
            try:
                yield
            except BaseException as error:
                current.interrupt(error)
                current.leaves_open = True
                self._wind_down()
                raise
            finally:
                if then:
                    then()
                self._steps.close()
                current.mode = mode
                current.branch = branch

    def count_open(self, count: int) -> None:
        """Add `count`, which may be negative, to the number of open branches. Raise ConfigError above the maximum."""
        if self.open_branches + count > bounds.BRANCHES:
            raise ConfigError(
                f"A run can have at most {bounds.BRANCHES:,} branches or tasks open at once. "
                "Give ctx.parallel() a concurrency=, or use ctx.map() to give each a run of its own."
            )
        self.open_branches += count
        self.current.most_branches = max(self.current.most_branches, self.open_branches)

    def spawn(self, branch: Branch, work: Callable[[], object], context: contextvars.Context) -> Fiber:
        """Create a fiber for `work`, and queue it to run."""

        def run() -> None:
            with suppress(WorkflowSuspended):
                work()

        fiber = Fiber(branch, run, context)
        self.wake(fiber)
        return fiber

    def wake(self, fiber: Fiber) -> None:
        """Queue the fiber to be resumed."""
        self.ready.append(partial(self._resume, fiber))

    def block(self, on_cancel: Callable[[], object] | None = None) -> None:
        """Pause the caller's fiber until it is resumed. Raise WorkflowSuspended if the pass is unwinding."""
        fiber = self._current_fiber()
        if not self._is_unwinding:
            fiber.on_cancel = on_cancel
            self._blocked[fiber] = None
            stacks.leave()
            fiber.on_cancel = None
        if self._is_unwinding:
            raise WorkflowSuspended

    def _current_fiber(self) -> Fiber:
        assert self.fiber
        return self.fiber

    def _resume(self, fiber: Fiber) -> None:
        """Run the fiber until it blocks or ends."""
        self._blocked.pop(fiber, None)
        self.fiber = fiber
        self.current.branch = fiber.branch
        try:
            fiber.stack.resume()
        finally:
            self.fiber = None

    # The scheduler's main loop.

    def run(self) -> None:
        """Run until no code can run and no call is open. Raise WorkflowSuspended if the pass ends first."""
        current = self.current
        while not current.outcome:
            if self.ready:
                self._steps.watch_arguments(False)
                self.ready.popleft()()
            elif self._settled and self._is_next(self._settled[0][0]):
                self._steps.watch_arguments(False)
                self.seen, _, fiber = heapq.heappop(self._settled)
                current.last_delivered = self.seen
                self._resume(fiber)
            elif self._settled or self._working or self._writes or self._pauses or self._steps or self._has_held_calls:
                self._check_may_work()
                self._steps.watch_arguments(True)
                self._do_next_work()
            else:
                return
        raise WorkflowSuspended

    def _is_next(self, seen: int) -> bool:
        """Return whether this outcome comes before every recorded outcome that the replay has not reached yet."""
        earliest = self.current.history.next_recorded_delivery()
        return earliest is None or seen < (earliest.seen or 0)

    def _check_may_work(self) -> None:
        """Stop the pass unless the whole history has been replayed and new work is allowed."""
        current = self.current
        unused = current.history.next_recorded_delivery() or current.history.unused
        if unused and not (unused.kind == "undo" and current.run.cancelling):
            current.stop(current.mismatch(unused, "does not ask for it."))
        if current.replay_only:
            current.stop(outcomes.REPLAYED)
        if current.runner.stopping and not current.run.cancelling:
            current.stop(outcomes.HANDED_BACK)
        self.stop_if_cancelling()

    def _do_next_work(self) -> None:
        """Do one piece of new work, or end the pass if there is none."""
        steps = self._steps
        self._working.extend(steps.finished())
        if self._working:
            self._resume(self._working.popleft())
        elif self._writes:
            self._flush()
        # Signals that have arrived go before steps that have not begun, but the two alternate so that neither starves.
        elif not self._steps_go_next and (fiber := self._pauses.first_to_wake(patient=bool(steps.running))):
            self._steps_go_next = bool(steps.queued)
            self._unpause(fiber)
        elif steps:
            self._steps_go_next = False
            self._working.extend(steps.start(others_wait=bool(self._pauses)))
            if not self._working:
                steps.wait(self._pauses.seconds_to_next_poll())
        elif self._steps_go_next:
            self._steps_go_next = False
        elif self._has_held_calls:
            self.current.stop(outcomes.CANCELLED if self.current.run.cancelling else outcomes.HANDED_BACK)
        else:
            self._suspend()

    def _suspend(self) -> None:
        """Suspend the run. If the pass can stay in memory, return once the run has been claimed again."""
        current = self.current
        suspension = replace(self._pauses.suspension(), suspended_after=current.last_delivered)
        if suspension.after_commit or not (self._pauses.can_stay_in_memory and pass_cache.may_cache(current)):
            current.stop(suspension)
        pass_cache.suspend(current, suspension, len(self._blocked))

    def _flush(self) -> None:
        """Commit the pending checkpoints together, and resume their fibers."""
        writes = self._writes
        self._writes = []
        if not self._steps:
            self.current.runner.between_steps()
        self.current.write([(self._assign_order(entry), took) for _, entry, took in writes])
        for fiber, _, _ in writes:
            self._resume(fiber)

    def _assign_order(self, entry: Entry) -> Entry:
        """Give the checkpoint its position, and its `seen` if it has an outcome. Return the checkpoint."""
        self.current.history.assign_position(entry)
        # A pass that is ending delivers nothing more, so it leaves the order to the next pass.
        is_leaving = self.current.outcome or (self.current.runner.dispatch_id and entry.status != "cancelled")
        if entry.status not in OPEN and not is_leaving:
            since = 0 if self._origin is None else self.current.clock.estimate() - self._origin
            entry.seen = self.current.history.allocate_delivery_order(since)
        return entry

    def _unpause(self, fiber: Fiber) -> None:
        """Move a paused fiber to the calls that have work to do."""
        self._pauses.remove(fiber)
        fiber.on_cancel = None
        self._working.append(fiber)

    def _wind_down(self) -> None:
        """Wait for the running steps and record them. Then raise WorkflowSuspended in every open call."""
        steps = self._steps
        ended = deque(each for each in self._working if each in steps.unrecorded)
        self._working.clear()
        self.ready.clear()
        while not self._is_unwinding and (ended or steps.running or self._writes):
            steps.close()
            ended.extend(steps.finished())
            with suppress(WorkflowSuspended):
                if ended:
                    self._resume(ended.popleft())
                elif self._writes:
                    self._flush()
                else:
                    steps.wait(1)
        self._is_unwinding = True
        self.unwinding_calls += 10 * (len(self._blocked) + self.open_branches)
        # Unwind the innermost fibers first, as an exception would.
        for fiber in reversed(list(self._blocked)):
            self._resume(fiber)
        self.ready.clear()

    # The methods of the mode, which durable calls use from within a fiber.

    @property
    def may_be_replaying(self) -> bool:
        return (self._is_replayed and self.seen != self.current.rewind_state.last_seen) or self.has_later_checkpoints

    @property
    def is_known_replay(self) -> bool:
        """Whether an earlier pass is known to have been past this point.

        A recorded outcome is no proof, since a crash may have come between its commit and the code that follows it.
        """
        current = self.current
        if not current.run.has_format_3_rules:
            return self.may_be_replaying
        suspended_after = current.run.suspended_after
        was_suspended_since = (
            self._is_replayed and suspended_after is not None and suspended_after >= current.last_delivered
        )
        return was_suspended_since or current.history.shows_work_after(current.last_delivered)

    @property
    def has_later_checkpoints(self) -> bool:
        return not self.current.history.is_spent or (self._is_replayed and bool(self._settled))

    def begin_call(self, kind: str = "") -> None:
        fiber = self.fiber
        if not fiber:
            return
        if _get_running_loop() is not self.outer_loop:
            raise ConfigError("A durable call was made inside asyncio.run(). Make the workflow async, and await it.")
        if self.current.run.has_format_3_rules:
            fiber.is_cleaning_up = cleanup.is_cleaning_up()
        else:
            fiber.is_cleaning_up = kind == "step" and cleanup.is_in_repeated_finally()
        if fiber.gives_up:
            fiber.is_cancelled = False
            raise BranchCancelled

    def enter(self, entry: Entry) -> None:
        current = self.current
        fiber = self._current_fiber()
        if entry.seen:
            self._wait_for_delivery(entry, is_replayed=True)
            return
        # This checkpoint is from before the workflow became async, when outcomes had only one possible order.
        if entry.seen is None and entry.status in SETTLED:
            return
        run = current.run
        entry.seen = 0
        if entry.status == NEW:
            entry.began_after = current.last_delivered
        self._is_replayed |= entry.status != NEW
        is_closed_by_cancel = run.cancelling and entry.status not in SETTLED
        is_cluster_for_other_step = current.runner.dispatch_id not in (None, entry.token)
        if is_closed_by_cancel or is_cluster_for_other_step:
            self._has_held_calls = True
            self.block()
        fiber.owes_attempt = self._may_have_been_interrupted(entry)
        if fiber.owes_attempt:
            current.interrupted_steps.add(entry.call_path)
        self._wait_to_work()
        if entry.status in SETTLED:
            self.deliver(entry)
        elif fiber.gives_up:
            self.give_up(entry)
        else:
            current.check_limits()

    def _may_have_been_interrupted(self, entry: Entry) -> bool:
        """Return whether this is a step that may have been running when an earlier pass died."""
        current = self.current
        run = current.run
        if entry.kind != "step" or self._has_new_outcome or current.has_written:
            return False
        if entry.status != "waiting":
            was_due = entry.status == NEW or (entry.status == "retrying" and (entry.wake_at or 0) <= run.now)
            return was_due and run.follows_interruption
        detail = json.loads(entry.detail or "{}")
        if "interrupted" in detail:
            return True
        if "cluster" in detail:
            return run.crashes > 0
        # It waited for a limit. A run that is blocked gives up its places in the queues.
        may_have_had_turn = run.follows_interruption and not run.was_blocked
        return may_have_had_turn and not hooks.only(LimitGates).is_queued(current, detail.get("turn", ""))

    def _wait_to_work(self) -> None:
        """Block the caller's fiber until the scheduler lets it do new work."""
        self._working.append(self._current_fiber())
        self.block()

    def stop_if_cancelling(self) -> None:
        # Hand the run back. The next pass delivers the outcomes of the steps that ended meanwhile, and so finds all the
        # undo steps.
        if self.current.journal.cancelling and not self.current.run.cancelling:
            self.current.stop(outcomes.HANDED_BACK)

    def write(self, entry: Entry, took: int) -> None:
        if self.current.journal.is_locked:
            self.current.write([(self._assign_order(entry), took)])
        else:
            self._writes.append((self._current_fiber(), entry, took))
            self.block()

    def deliver(self, entry: Entry) -> None:
        # An atomic step committed its checkpoint without a `seen`, so write it again, unless the pass is ending.
        if not (entry.seen or self.current.outcome):
            self.write(entry, 0)
        self._wait_for_delivery(entry, is_replayed=False)

    def _wait_for_delivery(self, entry: Entry, *, is_replayed: bool) -> None:
        """Block until this outcome is the next to be delivered. Raise BranchCancelled if the call was cancelled."""
        fiber = self._current_fiber()
        heapq.heappush(self._settled, (entry.seen or 0, entry.position, fiber))
        self.block()
        fiber.owes_attempt = False
        self.current.interrupted_steps.discard(entry.call_path)
        self._is_replayed = is_replayed
        self._has_new_outcome = self._has_new_outcome or not is_replayed
        if entry.status == "cancelled":
            self.begin_call()
            self.current.stop(self.current.mismatch(entry, "does not cancel it, as it did then."))

    def is_due(self, entry: Entry) -> bool:
        return False

    def pause(self, entry: Entry, note: str, after_commit: Callable[[], None] | None = None) -> None:
        """Block the caller's fiber until its wake time, signal or admission has come, or the fiber is cancelled."""
        fiber = self._current_fiber()
        # A step that has had its attempt by now does not wait for a retry in a branch that has lost.
        fiber.owes_attempt = entry.call_path in self.current.interrupted_steps
        if not fiber.gives_up:
            self._pauses.add(fiber, PausedCall(entry, note, after_commit))
            self.block(partial(self._unpause, fiber))
        if fiber.gives_up:
            self.give_up(entry)

    def perform(self, entry: Entry, work: StepAttempt) -> None:
        """Queue the attempt for a slot, and return once it has run, in another thread or in this one."""
        fiber = self._current_fiber()
        steps = self._steps

        def withdraw() -> None:
            steps.withdraw(fiber)
            self._working.append(fiber)

        steps.queued[fiber] = work, contextvars.copy_context()
        self.block(withdraw)
        if fiber in steps.unrecorded:
            steps.unrecorded.remove(fiber)
        elif fiber.gives_up:
            self.give_up(entry)
        else:
            self.current.run_attempt(work)

    @contextmanager
    def listening(self, tokens: Sequence[str]) -> Iterator[None]:
        self.begin_call()
        fiber = self._current_fiber()
        for token in filter(self.listens_on, tokens):
            raise ConfigError(
                f"Two branches wait on {token!r} at once, and a signal reaches only one. "
                "Wait in one branch, or give each a token of its own."
            )
        self._listeners.update(dict.fromkeys(tokens, fiber))
        try:
            yield
        finally:
            for token in tokens:
                if self._listeners.get(token) is fiber:
                    del self._listeners[token]

    def listens_on(self, token: str) -> bool:
        return token in self._listeners and not self._listeners[token].is_cancelled

    def must_poll(self, entry: Entry, tokens: int) -> bool:
        return entry.status == NEW or self._pauses.parked[entry.position] < tokens

    def give_up(self, entry: Entry) -> NoReturn:
        current = self.current
        if not self._current_fiber().is_cancelled:
            super().give_up(entry)
        if entry.status == "waiting":
            self._cancel_wait(entry)
        else:
            current.record(entry, "cancelled")
        self.deliver(entry)
        raise AssertionError("A cancelled checkpoint raises when it is shown.")

    @waiting.blocking
    def _cancel_wait(self, entry: Entry) -> None:
        with self.current.transaction(entry):
            waiters.unpark(entry.run_id, entry.position)
            for each in hooks.of(PassHooks):
                each.on_wait_cancelled(entry)
            self.current.record(entry, "cancelled")
