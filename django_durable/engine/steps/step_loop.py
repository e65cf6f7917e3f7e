"""Runs all async steps of a process on one event loop, so that a module-level client can keep its connections."""

import asyncio
import contextvars
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import tenancy, waiting
from django_durable.engine import stacks
from django_durable.log import logger
from django_durable.waiting import Wakeup

T = TypeVar("T")

# A loop that has not answered for this many seconds is reported as blocked.
_BLOCKED_SECONDS = 0.5

_step: contextvars.ContextVar["Step"] = contextvars.ContextVar("django_durable.async_step")
_start_lock = threading.Lock()
_NO_WAITER = Wakeup()


class Helper(NamedTuple):
    """A thread that an async step has asked for, as with `asyncio.to_thread`."""

    wrappers: list[BaseDatabaseWrapper]
    ended: Wakeup


class Step(NamedTuple):
    """What the loop needs to know of the step that a task works for."""

    name: str
    helpers: list[Helper]
    # Called before the coroutine starts, and after each of its `sync_to_async` calls.
    between_queries: Callable[[], None]
    around_helper: Callable[[], AbstractContextManager[object]]
    tenant: str | None = None


_NO_STEP = Step("", [], lambda: None, nullcontext)


class _Executor(ThreadPoolExecutor):
    """Starts a new thread for each call.

    A pooled thread would carry one run's database session to the next, or be lost to the pool if a call hangs.
    """

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = Future[T]()
        helper = Helper([], Wakeup())
        step = _step.get(_NO_STEP)
        helpers = step.helpers

        def call() -> T:
            with step.around_helper():
                for each in connections.all():
                    each.inc_thread_sharing()
                    helper.wrappers.append(each)
                with tenancy.activated_if_any(step.tenant):
                    return fn(*args, **kwargs)

        def serve() -> None:
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            finally:
                helpers.remove(helper)
                helper.ended.set()
                connections.close_all()

        helpers.append(helper)
        threading.Thread(target=serve, name="durable-helper", daemon=True).start()
        return future


def run(step: Step, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run the coroutine on the shared loop, and return its result.

    Its `sync_to_async` calls, and so its queries, are made by the caller.
    """
    with _start_lock:
        shared = _loop_of(os.getpid())
    calls = _SyncCalls(step.between_queries)
    context = contextvars.copy_context()
    results: list[T] = []
    errors: list[BaseException] = []

    def main_in_own_loop() -> None:
        try:
            with tenancy.activated(step.tenant), asyncio.Runner() as runner:
                runner.get_loop().set_default_executor(_Executor())
                runner.run(main(None))
        except BaseException as error:
            errors.append(error)
            calls.close()
        finally:
            connections.close_all()

    # `fallback` is an argument because two closures that name each other would keep the pass in memory after its end.
    async def main(fallback: Callable[[], None] | None) -> None:
        try:
            stacks.adopt(context)
            # A tenant that is kept in a thread-local cannot be current on the loop that all tenants share.
            if fallback and step.tenant is not None and tenancy.active() != step.tenant:
                threading.Thread(target=context.copy().run, args=[fallback], daemon=True).start()
                return
            calls.serve_this_task()
            results.append(await work())
        except BaseException as error:
            errors.append(error)
        calls.close()

    step.between_queries()
    context.run(_step.set, step)
    shared.start(main(main_in_own_loop), context)
    calls.serve()
    calls.forget_step()
    if errors:
        raise errors.pop()
    return results.pop()


class _SyncCalls(Executor):
    """Takes the `sync_to_async` calls of one step to whoever waits for that step."""

    def __init__(self, after_each: Callable[[], None]) -> None:
        self._after_each = after_each
        self._calls: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._is_closed = False
        self._wakeup = Wakeup()

    def serve_this_task(self) -> None:
        """Have asgiref send here the calls of the running task, and of the tasks that it starts."""
        key = ThreadSensitiveContext()
        SyncToAsync.thread_sensitive_context.set(key)
        SyncToAsync.context_to_thread_executor[key] = self
        if getattr(AsyncToSync.executors, "current", None):
            AsyncToSync.executors.current = None

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if self._is_closed:
            raise RuntimeError("sync_to_async() was called by a task that has outlived its step. Await the task.")
        future = Future[T]()
        self._calls.append((future, partial(fn, *args, **kwargs)))
        self._wakeup.set()
        return future

    def close(self) -> None:
        self._is_closed = True
        self._wakeup.set()

    def forget_step(self) -> None:
        """Drop what leads to the step's context, which would keep this object in asgiref's table for ever."""
        self._after_each = lambda: None
        self._wakeup = _NO_WAITER

    def serve(self) -> None:
        """Make the calls as they come, until the step has ended."""
        while self._wait_for_call():
            # All calls get the same thread, as asgiref promises. Only Django's own are known not to care.
            if waiting.is_on_shared_thread() and not _is_djangos(self._calls[0][1]):
                waiting.call_blocking(self.serve)
            else:
                waiting.call_blocking(self._make_call)

    def _wait_for_call(self) -> bool:
        """Return True once there is a call to make, or False if the step has ended."""
        while True:
            self._wakeup = Wakeup()
            if self._is_closed or self._calls:
                return bool(self._calls)
            self._wakeup.wait()

    def _make_call(self) -> None:
        future, call = self._calls.popleft()
        # asgiref leaves the loop in the thread, where a later async_to_sync() would find it.
        state = vars(SyncToAsync.threadlocal)
        before = dict(state)
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
        state.clear()
        state.update(before)
        self._after_each()


def _is_djangos(call: Any) -> bool:
    """Return whether the function that asgiref has wrapped in these partials is one of Django's ORM."""
    while isinstance(call, partial):
        call = call.args[-1] if call.args and isinstance(call.args[-1], partial) else call.func
    return str(getattr(call, "__module__", "")).startswith("django.db.")


class _SharedLoop:
    """The shared event loop, with a thread that runs it and a watchdog thread."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(_Executor())
        self.loop.set_task_factory(self._make_task)
        # For each task, the step that it works for.
        self.steps: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.busy = threading.Event()
        self._starting: deque[tuple[Coroutine[Any, Any, None], contextvars.Context]] = deque()
        self._is_start_due = False
        # The loop itself has only weak references to its tasks.
        self._tasks: set[asyncio.Task[None]] = set()
        for work, name in ((self._serve, "durable-loop"), (self._watch, "durable-loop-watch")):
            threading.Thread(target=contextvars.Context().run, args=[work], name=name, daemon=True).start()

    def start(self, step: Coroutine[Any, Any, None], context: contextvars.Context) -> None:
        """Have the loop run a step. Steps that come together wake it only once."""
        self._starting.append((step, context))
        if not self._is_start_due:
            self._is_start_due = True
            self.busy.set()
            self.loop.call_soon_threadsafe(self._start_tasks, context=contextvars.Context())

    def _start_tasks(self) -> None:
        self._is_start_due = False
        while self._starting:
            step, context = self._starting.popleft()
            task = asyncio.Task(step, loop=self.loop, context=context)
            self.steps[task] = context[_step].name
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _make_task(self, loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        """Create a task, and note which step it belongs to."""
        task: asyncio.Task[Any] = asyncio.Task(coro, loop=loop, **options)
        self.steps[task] = _step.get(_NO_STEP).name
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
