"""The one event loop of this process on which async steps run, so that a module's client can keep its connections."""

import asyncio
import contextvars
import os
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from asgiref.sync import SyncToAsync, async_to_sync

from django_durable.log import logger

T = TypeVar("T")

# A loop that has not answered for this long is blocked.
_BLOCKED = 0.5

_step: contextvars.ContextVar[str] = contextvars.ContextVar("django_durable.step_name", default="")
_starting = threading.Lock()


def run(step: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Wait for the coroutine. Its `sync_to_async` calls, and so its queries, are made in the calling thread."""
    with _starting:
        shared = _loop_of(os.getpid())

    async def named() -> T:
        _step.set(step)
        shared.steps[asyncio.current_task()] = step
        return await work()

    # asgiref starts a loop for each call, unless it believes this thread to be working for one.
    state = vars(SyncToAsync.threadlocal)
    before = dict(state)
    state.update(main_event_loop=shared.loop, main_event_loop_pid=os.getpid(), task_context=None)
    shared.busy.set()
    try:
        return async_to_sync(named)()
    finally:
        state.clear()
        state.update(before)


class _Shared:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_task_factory(self._make_task)
        # For each task, the step that it works for.
        self.steps: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.busy = threading.Event()
        for work, name in ((self._serve, "durable-loop"), (self._watch, "durable-loop-watch")):
            threading.Thread(target=contextvars.Context().run, args=[work], name=name, daemon=True).start()

    def _make_task(self, loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        task: asyncio.Task[Any] = asyncio.Task(coro, loop=loop, **options)
        self.steps[task] = _step.get()
        return task

    def _serve(self) -> None:
        while True:
            # Neither sys.exit() in a step's task nor loop.stop() may end the other steps.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()

    def _watch(self) -> None:
        while self.busy.wait():
            self.busy.clear()
            self.loop.call_soon_threadsafe((answered := threading.Event()).set)
            if not answered.wait(_BLOCKED) and (task := asyncio.current_task(self.loop)):
                logger.warning(
                    "The async step %r blocks the event loop, and so delays every other async step. "
                    "Await what it waits for, wrap that in sync_to_async(), or make the step a plain def.",
                    self.steps.get(task),
                )
            answered.wait()
            time.sleep(_BLOCKED / 2)
            if asyncio.all_tasks(self.loop):
                self.busy.set()


@cache
def _loop_of(pid: int) -> _Shared:
    """A forked child has none of its parent's threads."""
    return _Shared()
