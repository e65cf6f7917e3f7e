"""Runs all async steps of a process on one event loop, so that a module-level client can keep its connections."""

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

from asgiref.current_thread_executor import CurrentThreadExecutor
from asgiref.sync import SyncToAsync, async_to_sync
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable.log import logger

T = TypeVar("T")

# A loop that has not answered for this many seconds is reported as blocked.
_BLOCKED_SECONDS = 0.5

_step: contextvars.ContextVar[str] = contextvars.ContextVar("django_durable.step_name", default="")
_helpers: contextvars.ContextVar[list["Helper"]] = contextvars.ContextVar("django_durable.helpers")
_between_queries: contextvars.ContextVar[Callable[[], None]] = contextvars.ContextVar("django_durable.between_queries")
_start_lock = threading.Lock()


class Helper(NamedTuple):
    """A thread that an async step has asked for, as with `asyncio.to_thread`."""

    wrappers: list[BaseDatabaseWrapper]
    running: "threading.Lock"


class _Executor(ThreadPoolExecutor):
    """Starts a new thread for each call.

    A pooled thread would carry one run's database session to the next, or be lost to the pool if a call hangs.
    """

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = Future[T]()
        helper = Helper([], threading.Lock())
        helpers = _helpers.get([])

        def serve() -> None:
            for each in connections.all():
                each.inc_thread_sharing()
                helper.wrappers.append(each)
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)
            finally:
                helpers.remove(helper)
                helper.running.release()
                connections.close_all()

        helper.running.acquire()
        helpers.append(helper)
        threading.Thread(target=serve, name="durable-helper", daemon=True).start()
        return future


def run(
    step: str, helpers: list[Helper], work: Callable[[], Coroutine[Any, Any, T]], between_queries: Callable[[], None]
) -> T:
    """Run the coroutine on the shared loop, and return its result.

    Its `sync_to_async` calls, and so its queries, are made in the calling thread. `between_queries` is called there
    before the coroutine starts, and after each of them.
    """
    with _start_lock:
        shared = _loop_of(os.getpid())

    async def named() -> T:
        _step.set(step)
        _helpers.set(helpers)
        _between_queries.set(between_queries)
        shared.steps[asyncio.current_task()] = step
        return await work()

    # asgiref starts a new loop for each call, unless its thread-local state names a loop that this thread works for.
    state = vars(SyncToAsync.threadlocal)
    before = dict(state)
    state.update(main_event_loop=shared.loop, main_event_loop_pid=os.getpid(), task_context=None)
    shared.busy.set()
    between_queries()
    try:
        return async_to_sync(named)()
    finally:
        state.clear()
        state.update(before)


class _Loop(asyncio.SelectorEventLoop):
    """An event loop that tells a step's thread when one of its `sync_to_async` calls has ended."""

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> "asyncio.Future[T]":  # type: ignore[override]
        between_queries = _between_queries.get(None)
        if between_queries is None or not isinstance(executor, CurrentThreadExecutor):
            return super().run_in_executor(executor, func, *args)

        def call() -> T:
            try:
                return func(*args)
            finally:
                between_queries()

        return super().run_in_executor(executor, call)


class _SharedLoop:
    """The shared event loop, with a thread that runs it and a watchdog thread."""

    def __init__(self) -> None:
        self.loop = _Loop()
        self.loop.set_default_executor(_Executor())
        self.loop.set_task_factory(self._make_task)
        # For each task, the step that it works for.
        self.steps: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.busy = threading.Event()
        for work, name in ((self._serve, "durable-loop"), (self._watch, "durable-loop-watch")):
            threading.Thread(target=contextvars.Context().run, args=[work], name=name, daemon=True).start()

    def _make_task(self, loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        """Create a task, and note which step it belongs to."""
        task: asyncio.Task[Any] = asyncio.Task(coro, loop=loop, **options)
        self.steps[task] = _step.get()
        return task

    def _serve(self) -> None:
        while True:
            # Neither sys.exit() in a step's task nor loop.stop() may end the other steps.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()

    def _watch(self) -> None:
        """Ping the loop while it has tasks, and warn about a step that blocks it."""
        while self.busy.wait():
            self.busy.clear()
            answered = threading.Event()
            self.loop.call_soon_threadsafe(answered.set)
            is_blocked = not answered.wait(_BLOCKED_SECONDS)
            task = asyncio.current_task(self.loop) if is_blocked else None
            if task:
                logger.warning(
                    "The async step %r blocks the event loop, and so delays every other async step. "
                    "Await what it waits for, wrap that in sync_to_async(), or make the step a plain def.",
                    self.steps.get(task),
                )
            answered.wait()
            time.sleep(_BLOCKED_SECONDS / 2)
            if asyncio.all_tasks(self.loop):
                self.busy.set()


@cache
def _loop_of(pid: int) -> _SharedLoop:
    """Return this process's loop. It is cached by pid, because a forked child has none of its parent's threads."""
    return _SharedLoop()
