"""Adapts an agent's clock and threads to where its code is running: in a workflow, in a step, or outside both."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar, cast

from asgiref.sync import sync_to_async
from pydantic_ai import Agent
from pydantic_ai._enqueue import _UNIT_BODIES_RUN_HERE
from pydantic_ai._utils import _disable_threads

from django_durable import AsyncContext, ConfigError, current_context

T = TypeVar("T")

# The time that corresponds to zero on the clock of the workflow's event loop.
_origin: ContextVar[datetime | None] = ContextVar("django_durable.agent_origin", default=None)


class _InWorkflow:
    """A flag that is true only when it is tested from workflow code."""

    def __bool__(self) -> bool:
        return current_context() is not None


IN_WORKFLOW = _InWorkflow()


def workflow_context() -> AsyncContext:
    """Return the current workflow's context. Raise ConfigError unless the workflow is async."""
    ctx = current_context()
    if not isinstance(ctx, AsyncContext):
        raise ConfigError(
            "A durable agent was run in a workflow that is not async. Make it `async def` and await agent.run(), "
            "or run the whole agent inside one step."
        )
    return ctx


def keep_callbacks_inline() -> None:
    """Stop pydantic-ai from running sync callbacks in threads, which workflow code cannot use.

    The flag is never reset, since `IN_WORKFLOW` is false wherever else the context is copied to.
    """
    _disable_threads.set(cast(bool, IN_WORKFLOW))


async def start_clock() -> datetime:
    """Return the workflow's current time, and set the origin from which `read_clock` counts."""
    now = await workflow_context().now()
    _origin.set(now - timedelta(seconds=asyncio.get_running_loop().time()))
    return now


def read_clock() -> datetime:
    """Return the current time. In a workflow it follows the event loop's clock, and is the same on every pass."""
    origin = _origin.get()
    if IN_WORKFLOW and origin:
        return origin + timedelta(seconds=asyncio.get_running_loop().time())
    return datetime.now(UTC)


class _AttemptExecutor(Executor):
    """Runs a sync tool in the attempt's thread.

    The tool gets the connection that a sync step would, which is cleaned up and is in the attempt's transaction.
    """

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(sync_to_async(fn)(*args, **kwargs), asyncio.get_running_loop())


@contextmanager
def in_step() -> Iterator[None]:
    """Set up pydantic-ai for one attempt of a step."""
    # A tool's events must reach the workflow with its result, as on a replay, and not live from another thread.
    _UNIT_BODIES_RUN_HERE.set(None)
    with Agent.using_thread_executor(_AttemptExecutor()):
        yield
