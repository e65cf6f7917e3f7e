"""The steps of a pass's branches: those that wait for a slot, and those under way in other threads."""

import contextvars
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from django_durable.engine import stacks
from django_durable.engine.current_attempt import StepAttempt
from django_durable.engine.passes import Pass
from django_durable.features.branches.fibers import Fiber


class BranchSteps:
    def __init__(self, current: Pass) -> None:
        self._pass = current
        self.queued: dict[Fiber, tuple[StepAttempt, contextvars.Context]] = {}
        self.running: dict[Fiber, StepAttempt] = {}
        self._is_watching = True
        # Those whose step has been started, until they have gone on to record it.
        self.unrecorded: set[Fiber] = set()
        # A fiber whose step has ended, or None when a slot may have come free.
        self._inbox: SimpleQueue[Fiber | None] = SimpleQueue()
        self._landed: list[Fiber] = []
        self._slots = 1

    def __bool__(self) -> bool:
        return bool(self.queued or self.running)

    def start(self, *, others_wait: bool) -> list[Fiber]:
        """Start the steps that there is room for. Returns those that are to run theirs in the pass's own thread."""
        current, runner = self._pass, self._pass.runner
        room = self._claim_slots() - len(self.running)
        if room <= 0 or not self.queued:
            return []
        current.before_step()
        first, (work, _) = next(iter(self.queued.items()))
        # With nothing else to attend to, another thread would only cost time.
        is_alone = len(self.queued) == 1 and not (self.running or others_wait or work.is_timed)
        if is_alone or not runner.overlaps_steps:
            del self.queued[first]
            first.on_cancel = None
            return [first]
        for fiber in list(self.queued)[:room]:
            work, context = self.queued.pop(fiber)
            self.running[fiber] = work
            if work.watch:
                work.watch.begin()
            self.unrecorded.add(fiber)
            fiber.on_cancel = work.cancel
            runner.in_thread(partial(context.run, self._fly, context, work), partial(self._inbox.put, fiber))
        return []

    def watch_arguments(self, is_on: bool) -> None:
        """Turn this off while workflow code runs, which may change what the steps under way were given."""
        if is_on != self._is_watching:
            self._is_watching = is_on
            for watch in filter(None, (work.watch for work in self.running.values())):
                watch.resume() if is_on else watch.pause()

    def _fly(self, context: contextvars.Context, work: StepAttempt) -> None:
        stacks.adopt(context)
        self._pass.runner.with_connections(work.run)

    def _claim_slots(self) -> int:
        wanted = max(len(self.running) + len(self.queued), 1)
        if wanted > 1 or self._slots > 1:
            self._slots = wanted
            return self._pass.runner.slots_for(
                self._pass.claim, wanted, len(self.running), partial(self._inbox.put, None)
            )
        return 1

    def wait(self, seconds: float) -> None:
        with suppress(Empty):
            if fiber := self._inbox.get(timeout=min(seconds, 1)):
                self._landed.append(fiber)

    def finished(self) -> list[Fiber]:
        """Those whose step has ended, in that order."""
        while not self._inbox.empty():
            self.wait(0)
        landed, self._landed = self._landed, []
        for fiber in landed:
            del self.running[fiber]
        return landed

    def close(self) -> None:
        """Start no more, and give back the slots that are not in use."""
        self.queued.clear()
        self._claim_slots()
