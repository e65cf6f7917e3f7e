"""The thread on which passes run as greenlets. Each runs until it has to wait, and then the next one that is ready."""

import heapq
import itertools
import sys
import threading
import time
from asyncio import events
from contextlib import suppress
from contextvars import Context
from queue import Empty, SimpleQueue
from typing import Any

from greenlet import getcurrent, greenlet

from django_durable import waiting
from django_durable.engine import stacks
from django_durable.log import logger
from django_durable.waiting import Wakeup
from django_durable.worker.threads import new_check

_MAX_SPARE_GREENLETS = 256


class GreenThread(waiting.Caller):
    """A pass, as its workflow thread sees it. The defaults are for a member that runs no workflow code."""

    thread: "WorkflowThread"
    # Its run has been taken from it, so that it only has to unwind.
    is_abandoned = False

    @property
    def runs_no_more_code(self) -> bool:
        """Whether nothing that its workflow code does from now on can have any effect."""
        return True

    def before_resuming(self) -> None:
        """Called on the thread before the pass is started or resumed."""

    def run(self) -> None:
        """Run the pass. This must not raise."""

    def note_cannot_share(self) -> None:
        """The pass has done something that needs a thread of its own."""

    def move(self, parked: Wakeup | None) -> None:
        """Have the pass start, or its run replayed, on another thread. Afterwards schedule `parked`, to unwind it."""


class WorkflowThread:
    """One workflow thread. It is retired if a pass leaves a thread-local in it, or does not yield.

    A retired thread gets no new passes, and ends with its last one.
    """

    def __init__(self, name: str, context: Context) -> None:
        """Each pass gets a copy of `context`."""
        self.is_retired = False
        # The pass that is running, and how often one has been resumed.
        self.running: GreenThread | None = None
        self.switches = 0
        self.members: set[GreenThread] = set()
        self._context = context
        self._has_thread_locals = False
        # Holds a pass and what it waited on, or None for a pass that has not started.
        self._ready: SimpleQueue[tuple[GreenThread, Wakeup | None] | None] = SimpleQueue()
        self._timers: list[tuple[float, int, GreenThread, Wakeup]] = []
        self._timer_numbers = itertools.count()
        self._spares: list[greenlet] = []
        self._lock = threading.Lock()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def admit(self, member: GreenThread) -> bool:
        """Have a new pass started here. Return False if the thread is retired."""
        with self._lock:
            if self.is_retired:
                return False
            self.members.add(member)
            member.thread = self
        self._ready.put((member, None))
        return True

    def retire(self) -> None:
        with self._lock:
            self.is_retired = True
        self._ready.put(None)

    def schedule(self, member: GreenThread, wakeup: Wakeup) -> None:
        self._ready.put((member, wakeup))

    def park(self, member: GreenThread, wakeup: Wakeup, seconds: float | None) -> None:
        """Switch to other passes, and return when this one is resumed. Call this in the pass."""
        wakeup.parked.append(getcurrent())
        # It may have been scheduled, and found not to be parked, a moment ago.
        if wakeup.is_set and _take(wakeup) is not None:
            return
        if seconds is not None:
            self._add_timer(member, wakeup, seconds)
        # These belong to an async workflow, but Python keeps them in the thread.
        hooks = sys.get_asyncgen_hooks()
        loop = events._get_running_loop()
        if hooks.finalizer is None and loop is None:
            self._main.switch()
            return
        sys.set_asyncgen_hooks(None, None)
        events._set_running_loop(None)
        self._main.switch()
        sys.set_asyncgen_hooks(*hooks)
        events._set_running_loop(loop)

    def _add_timer(self, member: GreenThread, wakeup: Wakeup, seconds: float) -> None:
        timers = self._timers
        # A timer whose wait has ended early would keep its pass in memory.
        if len(timers) > 2 * len(self.members) + 16:
            timers[:] = sorted(each for each in timers if each[3].parked)
        heapq.heappush(timers, (time.monotonic() + seconds, next(self._timer_numbers), member, wakeup))

    def has_thread_locals(self) -> bool:
        """Return whether any pass has touched a thread-local. Call this on the thread."""
        return self._has_thread_locals or self._check.is_found()

    def move_ready_passes(self) -> None:
        """Move the passes that could go on. Another thread calls this while a pass does not yield."""
        for _, _, member, wakeup in self._timers.copy():
            self.schedule(member, wakeup)
        unwinding = []
        with suppress(Empty):
            while True:
                item = self._ready.get_nowait()
                if item and not self._move(*item):
                    unwinding.append(item)
        for item in [*dict.fromkeys(unwinding), None]:
            self._ready.put(item)

    def _move(self, member: GreenThread, wakeup: Wakeup | None) -> bool:
        """Move a pass that is ready. Return False if it has been moved before, and only has to unwind."""
        if member.is_abandoned:
            return False
        if wakeup is None:
            self.members.discard(member)
            member.move(None)
        elif (parked := _take(wakeup)) is not None:
            unwinding = Wakeup()
            unwinding.parked.append(parked)
            member.move(unwinding)
        return True

    def _serve(self) -> None:
        self.ident = threading.get_ident()
        self._main = getcurrent()
        self._check = new_check()
        with stacks.reused():
            while self.members or not self.is_retired:
                self._serve_next()
        for each in self._spares:
            each.throw()

    def _serve_next(self) -> None:
        """Wait for a pass to be ready, and resume it."""
        timers = self._timers
        while timers and timers[0][0] <= time.monotonic():
            self._ready.put(heapq.heappop(timers)[2:])
        try:
            item = self._ready.get(timeout=max(timers[0][0] - time.monotonic(), 0) if timers else None)
        except Empty:
            return
        if item is None:
            return
        member, wakeup = item
        if self._has_thread_locals and not member.runs_no_more_code:
            self._move(member, wakeup)
        elif wakeup is None:
            started = self._spares.pop() if self._spares else greenlet(self._run_passes)
            started.gr_context = self._context.copy()
            self._resume(member, started, [member])
        elif (parked := _take(wakeup)) is not None:
            self._resume(member, parked, None)

    def _resume(self, member: GreenThread, resumed: greenlet, message: list[GreenThread] | None) -> None:
        self.switches += 1
        self.running = waiting.callers[self.ident] = member
        member.before_resuming()
        resumed.switch(message)
        del waiting.callers[self.ident]
        self.running = None
        if not self._has_thread_locals and self._check.is_found():
            self._has_thread_locals = True
            member.note_cannot_share()
            self.retire()

    def _run_passes(self, message: list[GreenThread]) -> None:
        """Run one pass after another in a greenlet. A new greenlet for each would add a third to a quick pass."""
        while True:
            member = message.pop()
            try:
                member.run()
            except BaseException:
                # This thread has to go on, for the sake of the others.
                logger.exception("An error has escaped a pass or an attempt.")
            self.members.discard(member)
            del member
            if len(self._spares) >= _MAX_SPARE_GREENLETS:
                return
            getcurrent().gr_context = None
            self._spares.append(getcurrent())
            message = self._main.switch()


def _take(wakeup: Wakeup) -> Any:
    """Return the greenlet that is parked on the wakeup, or None. Only one caller gets it."""
    try:
        return wakeup.parked.pop()
    except IndexError:
        return None
