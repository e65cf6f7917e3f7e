"""Runs the steps of a pass's branches, several at a time if the runner allows it."""

import contextvars
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from django_durable.engine import stacks
from django_durable.engine.current_attempt import StepAttempt
from django_durable.engine.passes import Pass
from django_durable.features.branches.fibers import Fiber


class BranchSteps:
    """Tracks the steps that wait for a slot, and the steps that are running in other threads."""

    def __init__(self, current: Pass) -> None:
        self._pass = current
        self.queued: dict[Fiber, tuple[StepAttempt, contextvars.Context]] = {}
        self.running: dict[Fiber, StepAttempt] = {}
        self._is_watching = True
        # The fibers whose step has been started in a thread, until they resume to record its outcome.
        self.unrecorded: set[Fiber] = set()
        # Receives a fiber when its step has ended, or None when a slot may have come free.
        self._inbox: SimpleQueue[Fiber | None] = SimpleQueue()
        self._ended: list[Fiber] = []
        self._slots_wanted = 1

    def __bool__(self) -> bool:
        return bool(self.queued or self.running)

    def start(self, *, others_wait: bool) -> list[Fiber]:
        """Start the queued steps that have a slot. Return the fibers that are to run theirs in the pass's thread."""
        current = self._pass
        runner = self._pass.runner
        free_slots = self._claim_slots() - len(self.running)
        if free_slots <= 0 or not self.queued:
            return []
        current.before_step()
        first, (work, _) = next(iter(self.queued.items()))
        # When nothing else is running or waiting, another thread would only cost time.
        is_alone = len(self.queued) == 1 and not (self.running or others_wait or work.is_timed)
        if is_alone or not runner.overlaps_steps:
            del self.queued[first]
            first.on_cancel = None
            return [first]
        for fiber in list(self.queued)[:free_slots]:
            work, context = self.queued.pop(fiber)
            self.running[fiber] = work
            if work.watch:
                work.watch.begin()
            self.unrecorded.add(fiber)
            fiber.on_cancel = work.cancel
            runner.in_thread(partial(context.run, self._run_in_thread, context, work), partial(self._inbox.put, fiber))
        return []

    def watch_arguments(self, is_on: bool) -> None:
        """Resume or pause the watches on the running steps' inputs, which workflow code may change while it runs."""
        if is_on != self._is_watching:
            self._is_watching = is_on
            for watch in filter(None, (work.watch for work in self.running.values())):
                if is_on:
                    watch.resume()
                else:
                    watch.pause()

    def _run_in_thread(self, context: contextvars.Context, work: StepAttempt) -> None:
        """Run an attempt in the current thread, with its branch's context."""
        stacks.adopt(context)
        self._pass.runner.with_connections(work.run)

    def _claim_slots(self) -> int:
        """Tell the runner how many slots the steps want, and return how many steps may run at once."""
        wanted = max(len(self.running) + len(self.queued), 1)
        if wanted > 1 or self._slots_wanted > 1:
            self._slots_wanted = wanted
            return self._pass.runner.slots_for(
                self._pass.claim, wanted, len(self.running), partial(self._inbox.put, None)
            )
        return 1

    def wait(self, seconds: float) -> None:
        """Wait until a step ends or a slot may be free, for at most `seconds` and never more than one second."""
        with suppress(Empty):
            fiber = self._inbox.get(timeout=min(seconds, 1))
            if fiber:
                self._ended.append(fiber)

    def finished(self) -> list[Fiber]:
        """Return the fibers whose step has ended since the last call, in the order of ending."""
        while not self._inbox.empty():
            self.wait(0)
        ended = self._ended
        self._ended = []
        for fiber in ended:
            del self.running[fiber]
        return ended

    def close(self) -> None:
        """Drop the queued steps, and give back the slots that are not in use."""
        self.queued.clear()
        self._claim_slots()
