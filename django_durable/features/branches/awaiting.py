"""How an async workflow makes the same durable calls as a plain one: each runs in a fiber, and is awaited."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from django_durable.engine import guard
from django_durable.engine.outcomes import BranchCancelled
from django_durable.errors import FAILURES, ConfigError
from django_durable.features.branches.event_loop import Loop

T = TypeVar("T")


class Call(Coroutine[Any, Any, T]):
    """A coroutine that notices if nothing ever awaits it."""

    def __init__(self, loop: Loop, name: str, work: Callable[[], T], *, unwinds: bool = False) -> None:
        """If it `unwinds`, its caller sees a cancel only once the work has."""
        # A task that is made of it is known by this name.
        self.__name__ = name
        self._loop, self._work, self._unwinds = loop, work, unwinds
        self._upsets = loop.upsets
        self._inner: Coroutine[Any, Any, T] | None = None

    def _begun(self) -> Coroutine[Any, Any, T]:
        self._inner = self._inner or _run(self._loop, self._work, self._unwinds)
        return self._inner

    def __await__(self) -> Generator[Any, Any, T]:
        return self._begun().__await__()

    def send(self, value: Any) -> Any:
        return self._begun().send(value)

    def throw(self, *raised: Any) -> Any:
        return self._begun().throw(*raised)

    def close(self) -> None:
        self._begun().close()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"The call {self.__name__} has no {name!r} until it is awaited. Write `(await ...).{name}`."
        )

    def __del__(self) -> None:
        if self._inner is None and self._loop.upsets == self._upsets:
            self._loop.refuse(
                f"The workflow made the call {self.__name__} and never awaited it. Put `await` before it."
            )
        elif self._inner is None:
            # A cancel or an error since may be why.
            self._loop.warn("made the call %s and never awaited it", self.__name__)


async def _run(loop: Loop, work: Callable[[], T], unwinds: bool) -> T:
    scheduler, current = loop.scheduler, loop.scheduler.current
    if current.outcome and current.will_not_unwind():
        await loop.create_future()
    current.check_call()
    if asyncio.get_running_loop() is not loop:
        raise ConfigError("A durable call was awaited in another event loop. Await it in the workflow's own.")
    answer, ended = loop.create_future(), loop.create_future()

    task = asyncio.current_task()

    def run() -> None:
        try:
            result = work()
            if not answer.done():
                answer.set_result(result)
        except BranchCancelled:
            answer.cancel()
        except current.runner.interruptions:
            raise
        except FAILURES as error:
            loop.upsets += 1
            if not answer.done():
                answer.set_exception(error)
            else:
                loop.note_lost_error(task, error)
        if not ended.done():
            ended.set_result(None)

    fiber = scheduler.spawn(loop.branch, run, contextvars.copy_context())
    try:
        result: T = await answer
    except asyncio.CancelledError:
        if not current.outcome:
            fiber.cancel()
            if unwinds:
                await ended
        raise
    return result


def call_as_task(loop: Loop, body: Callable[[], Any]) -> Any:
    """Run an async branch of `ctx.parallel` or `ctx.race`, from the fiber that stands for it."""
    scheduler, fiber = loop.scheduler, loop.scheduler.fiber
    assert fiber

    @guard.runs_workflow_code
    async def run() -> Any:
        result = body()
        return await result if inspect.isawaitable(result) else result

    task = loop.start(run(), fiber.branch)
    task.add_done_callback(lambda task: None if scheduler.current.outcome else scheduler.wake(fiber))
    scheduler.block(task.cancel_after_cleanup if scheduler.current.run.has_format_3_rules else task.cancel)
    if task.cancelled():
        scheduler.begin_call()
    return task.result()
