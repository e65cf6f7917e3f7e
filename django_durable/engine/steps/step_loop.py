"""The one event loop of this process on which async steps run, so that a module's client can keep its connections."""

import asyncio
import contextvars
import os
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar

from asgiref.sync import SyncToAsync, async_to_sync
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable.log import logger

T = TypeVar("T")

# A loop that has not answered for this long is blocked.
_BLOCKED = 0.5

_step: contextvars.ContextVar[str] = contextvars.ContextVar("django_durable.step_name", default="")
_helpers: contextvars.ContextVar[list["Helper"]] = contextvars.ContextVar("django_durable.helpers")
_starting = threading.Lock()


class Helper(NamedTuple):
    """A thread that an async step has asked for, as with `asyncio.to_thread`."""

    wrappers: list[BaseDatabaseWrapper]
    running: "threading.Lock"


class _Executor(ThreadPoolExecutor):
    """A new thread for each call. One that was kept would carry a run's session to the next, or be lost in a hang."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        answer, helper, helpers = Future[T](), Helper([], threading.Lock()), _helpers.get([])

        def serve() -> None:
            for each in connections.all():
                each.inc_thread_sharing()
                helper.wrappers.append(each)
            try:
                if answer.set_running_or_notify_cancel():
                    answer.set_result(fn(*args, **kwargs))
            except BaseException as error:
                answer.set_exception(error)
            finally:
                helpers.remove(helper)
                helper.running.release()
                connections.close_all()

        helper.running.acquire()
        helpers.append(helper)
        threading.Thread(target=serve, name="durable-helper", daemon=True).start()
        return answer


def run(step: str, helpers: list[Helper], work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Wait for the coroutine. Its `sync_to_async` calls, and so its queries, are made in the calling thread."""
    with _starting:
        shared = _loop_of(os.getpid())

    async def named() -> T:
        _step.set(step), _helpers.set(helpers)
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
        self.loop.set_default_executor(_Executor())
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
