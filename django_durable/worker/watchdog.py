"""Notices workflow code that does not end. The other passes move to a new thread, and then the run is blocked."""

import ctypes
import gc
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import methodcaller
from types import FrameType
from typing import Any

from django_durable import bounds, log, waiting
from django_durable.engine import guard, outcomes
from django_durable.engine.outcomes import WorkflowSuspended
from django_durable.worker.worker_pass import Placement, WorkerPass
from django_durable.worker.workflow_thread import WorkflowThread

# After this many seconds, code that has not yielded counts as stuck.
_STUCK_SECONDS = 1.0
_SHORT_SWITCH_INTERVAL = 0.0001


@dataclass(slots=True)
class _Observation:
    """For how long a pass has been seen to make no durable call, and not to wait."""

    progress: tuple[int, int]
    seconds: float = 0.0
    # The part of it that was spent in workflow code.
    workflow_seconds: float = 0.0
    is_in_workflow_code: bool = False
    is_reported: bool = False


class Watchdog:
    """Looks at the passes' threads several times a second. Time for which the process was frozen does not count."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._usual_interval: float | None = None
        self._observations: dict[WorkerPass, _Observation] = {}

    def look(self, interval: float, *, stopping: bool) -> int:
        """Deal with the passes that have been stuck for long enough, and return how many are stuck now."""
        threads = {running: each for each in self._placement.shared_threads.all if (running := each.running)}
        before = self._observations
        self._observations = {}
        stuck = 0
        for each in [*threads, *self._placement.in_own_threads]:
            assert isinstance(each, WorkerPass)
            thread = threads.get(each)
            current = each.current
            progress = thread.switches if thread else 0, current.calls if current else 0
            seen = before.get(each)
            if seen is None or seen.progress != progress:
                self._observations[each] = _Observation(progress)
                continue
            self._observations[each] = seen
            frames = _workflow_frames(each)
            seen.is_in_workflow_code = bool(frames)
            seen.seconds += interval
            seen.workflow_seconds += interval if frames else 0
            if (seen.seconds if thread else seen.workflow_seconds) >= _STUCK_SECONDS:
                self._deal_with(each, thread, seen, frames, stopping)
                stuck += not each.is_abandoned
        self._share_the_gil(any(each.is_in_workflow_code for each in self._observations.values()))
        return stuck

    def _share_the_gil(self, is_wanted: bool) -> None:
        """Have threads take turns more often while workflow code may be in a loop.

        A query needs the GIL back many times, and would wait the whole interval for it each time, holding its locks.
        """
        if is_wanted and self._usual_interval is None:
            self._usual_interval = sys.getswitchinterval()
            sys.setswitchinterval(min(self._usual_interval, _SHORT_SWITCH_INTERVAL))
        elif not is_wanted and self._usual_interval is not None:
            sys.setswitchinterval(self._usual_interval)
            self._usual_interval = None

    def _deal_with(
        self,
        stuck: WorkerPass,
        thread: WorkflowThread | None,
        seen: _Observation,
        frames: list[FrameType],
        stopping: bool,
    ) -> None:
        run = stuck.claim.run
        if thread:
            thread.retire()
            thread.move_ready_passes()
            # Anything else that takes this long, such as an import, does so only once.
            if frames or any(each.f_globals is vars(logging) for each in _stack_of(thread.ident)):
                self._placement.give_own_threads(run)
        if stuck.is_abandoned:
            return
        if stopping and (thread or frames):
            stuck.abandon(outcomes.HANDED_BACK, then=partial(_interrupt, stuck))
        elif frames and seen.workflow_seconds >= bounds.WORKFLOW_CODE_SECONDS and not seen.is_reported:
            seen.is_reported = True
            problem = (
                f"has run for {bounds.WORKFLOW_CODE_SECONDS:g} s outside any step, and may never end. "
                "Wait with ctx.sleep() or ctx.wait_for_signal(), and move slow work into a step."
            )
            error = guard.describe([(frame, frame.f_lineno) for frame in frames], problem)
            if run.has_format_3_rules:
                stuck.abandon(outcomes.blocked(run, error), then=partial(_interrupt, stuck))
            else:
                log.event(run, "is stuck: %s", error, level=logging.WARNING)


def _workflow_frames(running: WorkerPass) -> list[FrameType]:
    """Return the pass's frames, innermost first, if it is in workflow code just now."""
    current = running.current
    if current is None or (current.open_attempts and not current.mode.in_branches):
        return []
    stack = _stack_of(running.ident)
    # A query in `ctx.unguarded()` may be waiting for a slot.
    if not stack or stack[0].f_globals is vars(waiting) or waiting.callers.get(running.ident) is not running:
        return []
    return guard.workflow_frames(stack)


def _stack_of(ident: int) -> list[FrameType]:
    """Return another thread's frames, innermost first.

    CPython can crash if that thread runs while its frames are being read. So they are read in one call that runs no
    Python code, with the garbage collector off, and the GIL is never released in between.
    """
    innermost = map(methodcaller("get", ident), starmap(sys._current_frames, [()]))  # noqa: TID251
    frames: Iterator[Any] = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return list(frames)
    finally:
        if was_enabled:
            gc.enable()


def _interrupt(abandoned: WorkerPass) -> None:
    """Raise in the pass's workflow code, so that a loop stops using the CPU. A wait for a lock cannot be ended."""
    if _workflow_frames(abandoned):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(abandoned.ident), ctypes.py_object(WorkflowSuspended))
