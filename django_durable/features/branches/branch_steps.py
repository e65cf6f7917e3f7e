"""Runs the steps of a pass's branches, several at a time if the runner allows it."""

import contextvars
from collections import deque
from functools import partial
from itertools import islice

from django_durable.engine import outcomes
from django_durable.engine.current_attempt import StepAttempt
from django_durable.engine.passes import Pass
from django_durable.engine.runner import SlotRequest
from django_durable.features.branches.fibers import Fiber
from django_durable.waiting import Wakeup


class BranchSteps:
    """Tracks the steps that wait for a slot, and the steps that are running in other threads."""

    def __init__(self, current: Pass) -> None:
        self._pass = current
        self.queued: dict[Fiber, tuple[StepAttempt, contextvars.Context]] = {}
        self.running: dict[Fiber, StepAttempt] = {}
        self._is_watching = True
        # The fibers whose step has been started in a thread, until they resume to record its outcome.
        self.unrecorded: set[Fiber] = set()
        # The slots that have been asked for, which is done for the queued steps in their order.
        self._requests: dict[Fiber, SlotRequest] = {}
        # Other threads add the fibers whose request has been answered, and those whose step has ended.
        self._answered: deque[Fiber] = deque()
        self._ended: deque[Fiber] = deque()
        self._wakeup = Wakeup()

    def __bool__(self) -> bool:
        return bool(self.queued or self.running)

    def start(self, *, others_wait: bool) -> list[Fiber]:
        """Start the queued steps that have a slot. Return the fibers that are to run theirs in the pass's thread."""
        current = self._pass
        runner = current.runner
        if not self.queued:
            # Any answers are for steps that have been withdrawn.
            self._answered.clear()
            return []
        first, (work, _) = next(iter(self.queued.items()))
        # When nothing else is running or waiting, the step can have the pass's own connections.
        is_alone = len(self.queued) == 1 and not (self.running or self._requests or others_wait or work.is_timed)
        if is_alone or not runner.overlaps_steps:
            current.before_step()
            del self.queued[first]
            first.on_cancel = None
            return [first]
        for fiber, (work, _) in list(islice(self.queued.items(), len(self._requests), None)):
            self._requests[fiber] = runner.request_slot(work, partial(self._post, self._answered, fiber))
        if self._answered:
            current.before_step()
        for _ in range(len(self._answered)):
            self._start_answered(self._answered.popleft())
        return []

    def _start_answered(self, fiber: Fiber) -> None:
        """Start the fiber's step if it has been granted a slot. Hand the run back if it has been refused one."""
        request = self._requests.get(fiber)
        if request and request.is_refused:
            self._pass.stop(outcomes.no_slot(self._pass.run))
        if not (request and request.is_granted):
            return
        del self._requests[fiber]
        work, context = self.queued.pop(fiber)
        self.running[fiber] = work
        if work.watch:
            work.watch.begin()
        self.unrecorded.add(fiber)
        fiber.on_cancel = work.cancel
        self._pass.runner.start_attempt(work, request, context, partial(self._post, self._ended, fiber))

    def _post(self, inbox: deque[Fiber], fiber: Fiber) -> None:
        """Add the fiber to one of the two inboxes, and wake the pass. Any thread may call this."""
        inbox.append(fiber)
        self._wakeup.set()

    def withdraw(self, fiber: Fiber) -> None:
        """Drop a queued step."""
        del self.queued[fiber]
        request = self._requests.pop(fiber, None)
        if request:
            request.release()

    def watch_arguments(self, is_on: bool) -> None:
        """Resume or pause the watches on the running steps' inputs, which workflow code may change while it runs."""
        if is_on != self._is_watching:
            self._is_watching = is_on
            for watch in filter(None, (work.watch for work in self.running.values())):
                if is_on:
                    watch.resume()
                else:
                    watch.pause()

    def wait(self, seconds: float) -> None:
        """Wait until a step ends or gets a slot, for at most `seconds` and never more than one second."""
        self._wakeup = Wakeup()
        if not (self._ended or self._answered):
            self._wakeup.wait(min(seconds, 1))

    def finished(self) -> list[Fiber]:
        """Return the fibers whose step has ended since the last call, in the order of ending."""
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        for fiber in ended:
            del self.running[fiber]
        return ended

    def close(self) -> None:
        """Drop the queued steps."""
        for fiber in reversed(list(self.queued)):
            self.withdraw(fiber)
        self._answered.clear()
