"""The event loop of an async workflow. It has no I/O, its clock advances only with outcomes, and timers are durable."""

import asyncio
import contextvars
import logging
import sys
from asyncio import events
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod
from types import CellType
from typing import Any, NoReturn, TypeVar

from django_durable import instants, log
from django_durable.engine import guard, stacks
from django_durable.engine.call_paths import Branch
from django_durable.engine.outcomes import BranchCancelled, WorkflowSuspended
from django_durable.errors import ConfigError
from django_durable.features.branches import cleanup
from django_durable.features.branches.fibers import Fiber
from django_durable.features.branches.scheduler import BranchScheduler

T = TypeVar("T")

# This many callbacks with no outcome between them means that the workflow is busy-waiting.
_MAX_SPINS = 200_000
# How many times the remaining tasks are cancelled, before those that still go on are abandoned.
_ROUNDS = 20
_NEEDS_A_STEP = (
    "add_reader add_writer add_signal_handler call_soon_threadsafe connect_accepted_socket connect_read_pipe "
    "connect_write_pipe create_connection create_datagram_endpoint create_server create_unix_connection "
    "create_unix_server getaddrinfo getnameinfo run_in_executor sendfile sock_accept sock_connect sock_recv "
    "sock_recv_into sock_recvfrom sock_recvfrom_into sock_sendall sock_sendfile sock_sendto start_tls subprocess_exec "
    "subprocess_shell"
)


class _Future(asyncio.Future[Any]):
    """A future that hashes by its sequence number, and not by its address.

    asyncio keeps tasks and futures in sets, whose order must be the same on every replay.
    """

    def __init__(self, loop: "Loop") -> None:
        self._number = loop.next_number()
        super().__init__(loop=loop)

    def __hash__(self) -> int:
        return self._number


class Task(asyncio.Task[Any]):
    """A task with its own branch. Like `_Future`, it hashes by its sequence number."""

    def __init__(self, coro: Coroutine[Any, Any, Any], loop: "Loop", branch: Branch, **options: Any) -> None:
        self._number = loop.next_number()
        self.branch = branch
        self._workflow_loop = loop
        super().__init__(coro, loop=loop, **options)

    def __hash__(self) -> int:
        return self._number

    def cancel(self, msg: Any = None) -> bool:
        self._workflow_loop.disruptions += not self.done()
        return super().cancel(msg)

    def add_done_callback(self, fn: Any, /, **options: Any) -> None:
        # gather() retrieves its tasks' errors and puts the first in an outer future, which can be reached only through
        # this callback's closure. Keep that future, to check later that the error was awaited.
        if getattr(fn, "__qualname__", "") == "gather.<locals>._done_callback":
            closure = dict(zip(fn.__code__.co_freevars, fn.__closure__, strict=True))
            self._workflow_loop.gathers.setdefault(fn, closure["outer"])
        super().add_done_callback(fn, **options)

    @property
    def is_awaited(self) -> bool:
        """Whether anything other than the loop has a callback for the task's end."""
        return any(
            getattr(callback, "__self__", None) is not self._workflow_loop for callback, _ in self._callbacks or ()
        )

    def cancel_after_cleanup(self, *_: object) -> None:
        """Cancel the task, as `ctx.race` does a loser. If it is in a `finally` block, let that block end first."""
        if not cleanup.is_coroutine_cleaning_up(self.get_coro()):
            self.cancel()
            return
        awaited = self._fut_waiter  # type: ignore[attr-defined]
        if awaited:
            awaited.add_done_callback(self.cancel_after_cleanup)
        else:
            self._workflow_loop.call_soon(self.cancel_after_cleanup)


class Loop(asyncio.AbstractEventLoop):
    """An event loop whose callbacks are run by the pass's BranchScheduler, in the same order on every replay."""

    def __init__(self, scheduler: BranchScheduler, sleep: Callable[[float], object]) -> None:
        """`sleep` is the durable call behind the loop's timers. It takes seconds."""
        self.scheduler = scheduler
        # How many tasks have been cancelled and calls have raised. Either is a valid reason for a call to go unawaited.
        self.disruptions = 0
        self._sleep = sleep
        self._root = scheduler.current.branch
        self._tasks: dict[Task, None] = {}
        # The tasks that close async generators. `_cancel_all` lets them finish.
        self._closers: set[Task] = set()
        self._timers: dict[int, Fiber] = {}
        # The tasks that raised an error which nothing had retrieved when they ended.
        self._failed_tasks: list[asyncio.Task[Any]] = []
        # For each gather(): its callback, and the cell that holds its future.
        self.gathers: dict[object, CellType] = {}
        # The errors of steps that were still running when the workflow returned.
        self._late_errors: list[BaseException] = []
        # The tasks that nothing awaited or had cancelled when the workflow returned.
        self._abandoned: set[Task] = set()
        self._misuse: ConfigError | None = None
        self._last_number = 0
        self._spins = 0
        self._spinning_at = 0
        self._is_closed = False

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        """Run `main` and return its result. As in `asyncio.run`, tasks left at the end are cancelled and awaited."""
        root = self.start(main, self._root)
        root.add_done_callback(self._on_workflow_done)
        with self._finalizing_generators(), self.scheduler.as_mode(then=self._close):
            self.scheduler.run()
            if not root.done():
                self.refuse(
                    "The workflow waits for something that no durable call can bring about, such as real I/O, "
                    "a thread, or a lock that is never released. Move I/O and threads into a step."
                )
            for _ in range(_ROUNDS):
                if self._tasks:
                    self._cancel_all()
                    self.scheduler.run()
        if self._misuse:
            raise self._misuse
        result: T = root.result()
        self.raise_unawaited_error()
        return result

    def raise_unawaited_error(self) -> None:
        """Raise the first error of a task that the workflow never awaited. Call this before the workflow ends."""
        if not self.scheduler.current.run.has_format_3_rules:
            return
        futures = [*self._failed_tasks, *(cell.cell_contents for cell in self.gathers.values())]
        unawaited = [each.exception() for each in futures if each is not None and each._log_traceback]
        for error in (*unawaited, *self._late_errors):
            if isinstance(error, Exception):
                error.add_note("It was raised in a task that the workflow never awaited.")
                raise error

    def note_lost_error(self, task: object, error: BaseException) -> None:
        """Keep the error of a call that failed after its task was cancelled, if the workflow had abandoned the task."""
        if task in self._abandoned:
            self._late_errors.append(error)

    def _on_workflow_done(self, root: object) -> None:
        """Note which tasks the finished workflow has abandoned, and cancel all that remain."""
        self._abandoned = {each for each in self._tasks if not (each.cancelling() or each.is_awaited)}
        self._cancel_all()

    @contextmanager
    def _finalizing_generators(self) -> Iterator[None]:
        """Close each unfinished async generator in a task, so that the steps in its `finally` run after a `break`."""

        def close(generator: AsyncGenerator[Any, Any]) -> None:
            if not self.scheduler.current.outcome:
                self._closers.add(self.start(generator.aclose(), self._root.task("aclose")))

        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(None, close)
        try:
            yield
        finally:
            sys.set_asyncgen_hooks(*hooks)

    def warn(self, message: str, *args: object) -> None:
        """Log a warning about the run, except during replay or after the loop has closed."""
        if not (self._is_closed or self.scheduler.current.is_replaying):
            log.event(self.scheduler.current.run, message, *args, level=logging.WARNING, may_wait=False)

    def refuse(self, reason: str) -> None:
        """Fail the workflow with a ConfigError, from a place that has no caller to raise to."""
        if not (self._misuse or self._is_closed or self.scheduler.current.outcome):
            self._misuse = ConfigError(reason)
            self.scheduler.ready.appendleft(self._cancel_all)

    def _cancel_all(self) -> None:
        """Cancel every timer, and every task except those that close generators."""
        for task in [each for each in self._tasks if each not in self._closers]:
            task.cancel()
        for timer in list(self._timers.values()):
            timer.cancel()

    def _close(self) -> None:
        """Unwind the remaining tasks, and close the loop. By now their durable calls raise, and timers never fire."""
        ready = self.scheduler.ready
        for _ in range(_ROUNDS):
            for task in list(self._tasks):
                task.cancel()
            # Tasks that wait for each other need many callbacks, but a task that spins must not run for ever.
            for _ in range(_ROUNDS * (len(self._tasks) + 1)):
                if ready:
                    ready.popleft()()
        self._is_closed = True
        if self._tasks:
            stacks.keep(self)

    def start(self, coro: Coroutine[Any, Any, Any], branch: Branch, **options: Any) -> Task:
        """Start a task on the given branch."""
        task = Task(coro, self, branch, **{**options, "name": options.get("name") or f"branch {branch.prefix}"})
        self._tasks[task] = None
        task.add_done_callback(self._discard)
        return task

    def _discard(self, task: Task) -> None:
        del self._tasks[task]

    @property
    def branch(self) -> Branch:
        """The branch of the running task, or the workflow's own outside a task."""
        task = asyncio.current_task(self)
        return task.branch if isinstance(task, Task) else self._root

    def outside(self, work: Callable[[], T]) -> T:
        """Call `work` as if this loop were not running.

        Django refuses queries, and hides its connections, while a loop is running in the thread.
        """
        running = events._get_running_loop()
        task = asyncio.current_task(self)
        # `work` may leave this stack for good, and asyncio must not go on thinking that the task is running.
        if task:
            asyncio._leave_task(self, task)
        events._set_running_loop(self.scheduler.outer_loop)
        try:
            return work()
        finally:
            events._set_running_loop(running)
            if task:
                asyncio._enter_task(self, task)

    def next_number(self) -> int:
        """Return the sequence number for a new task or future."""
        self._last_number += 1
        return self._last_number

    @guard.runs_workflow_code
    def _run(self, handle: asyncio.Handle) -> None:
        """Run one callback with this as the running loop. Fail the workflow if it is busy-waiting."""
        if handle.cancelled():
            return
        self._spins = self._spins + 1 if self._spinning_at == self.scheduler.seen else 0
        self._spinning_at = self.scheduler.seen
        if self._spins == _MAX_SPINS:
            self.refuse("The workflow spins without waiting. Give asyncio.sleep() a length, or wait for an event.")
        elif self._spins == 2 * _MAX_SPINS:
            self.scheduler.current.block("The workflow spins without waiting, and ignores being cancelled.")
        events._set_running_loop(self)
        try:
            handle._run()
        finally:
            events._set_running_loop(self.scheduler.outer_loop)

    # The methods that asyncio calls on a loop.

    def create_future(self) -> asyncio.Future[Any]:
        return _Future(self)

    def create_task(self, coro: Any, *, name: str | None = None, context: Any = None, **later: Any) -> Task:
        try:
            if _is_for_as_completed():
                raise ConfigError(
                    "asyncio.as_completed() starts bare coroutines in an order that differs between passes. "
                    "Give it tasks: [asyncio.create_task(each) for each in coroutines]."
                )
            self.scheduler.count_open(1)
        except ConfigError:
            self.disruptions += 1
            coro.close()
            raise
        task = self.start(coro, self.branch.task(getattr(coro, "__name__", "")), name=name, context=context)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: "asyncio.Task[Any]") -> None:
        """Count a task as closed, and warn if nothing retrieves its error."""

        def report(iterations_left: int) -> None:
            if task._log_traceback and iterations_left:
                self.call_soon(report, iterations_left - 1)
            elif task._log_traceback:
                self.warn("has a task that raised %r, and nothing awaits it yet", task._exception)

        self.scheduler.count_open(-1)
        if task._log_traceback:
            self._failed_tasks.append(task)
        # Warn only after whatever awaits the task has run. Through asyncio.wait(), that takes several iterations.
        report(_ROUNDS)

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        handle = asyncio.Handle(callback, args, self, context)
        if not self._is_closed:
            self.scheduler.ready.append(partial(self._run, handle))
        return handle

    def time(self) -> float:
        return self.scheduler.seen / instants.SECOND

    def call_at(self, when: float, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return self.call_later(when - self.time(), callback, *args, context=context)

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = asyncio.TimerHandle(self.time() + delay, callback, args, self, context)

        def wait() -> None:
            try:
                self._sleep(delay)
                self.scheduler.ready.append(partial(self._run, handle))
            except BranchCancelled:
                pass
            except ConfigError as refusal:
                self.refuse(str(refusal))
            finally:
                del self._timers[id(handle)]

        if not self.scheduler.current.outcome:
            self._timers[id(handle)] = self.scheduler.spawn(self.branch, wait, contextvars.copy_context())
        return handle

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        timer = self._timers.get(id(handle))
        if timer:
            timer.cancel()

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        # `_on_task_done` reports a task's error. A callback's error would otherwise leave no trace.
        error = context.get("exception")
        if "handle" in context and not isinstance(error, WorkflowSuspended):
            self.refuse(f"A callback of the workflow's event loop raised {error!r}. Catch that in the callback.")

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return not self._is_closed

    def is_closed(self) -> bool:
        return self._is_closed

    def get_task_factory(self) -> None:
        return None


def _refuse_io(loop: Loop, name: str, *args: Any, **options: Any) -> NoReturn:
    """Stand in for each loop method that does real I/O. Block the run if it is guarded, or else raise ConfigError."""
    guard.check(guard.AWAITED_IO)
    raise ConfigError(
        f"An async workflow awaited real I/O or a thread ({name}), which a replay could not repeat. "
        "Move it into a function, and await ctx.step(that)."
    )


def _is_for_as_completed() -> bool:
    """Return whether `create_task` was called by `asyncio.as_completed()`."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") == "asyncio.tasks":
        if frame.f_code.co_qualname.startswith(("as_completed", "_AsCompletedIterator")):
            return True
        frame = frame.f_back
    return False


for _name in _NEEDS_A_STEP.split():
    setattr(Loop, _name, partialmethod(_refuse_io, _name))
