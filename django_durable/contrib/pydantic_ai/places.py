"""An agent's code runs in a workflow, in a step, or outside both. This is what differs between those places."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar, cast

from asgiref.sync import sync_to_async
from django.db import transaction
from pydantic_ai import Agent, CallDeferred
from pydantic_ai._enqueue import _UNIT_BODIES_RUN_HERE
from pydantic_ai._utils import _disable_threads

from django_durable import AsyncContext, ConfigError, current_context
from django_durable.models import Run

T = TypeVar("T")

# The moment at which the workflow's loop read zero.
_origin: ContextVar[datetime | None] = ContextVar("django_durable.agent_origin", default=None)


class _InWorkflow:
    def __bool__(self) -> bool:
        return current_context() is not None


IN_WORKFLOW = _InWorkflow()


def workflow_context() -> AsyncContext:
    ctx = current_context()
    if not isinstance(ctx, AsyncContext):
        raise ConfigError(
            "A durable agent was run in a workflow that is not async. Make it `async def` and await agent.run(), "
            "or run the whole agent inside one step."
        )
    return ctx


def keep_callbacks_inline() -> None:
    """A workflow has no threads. This is never undone, since it is false wherever else the context is copied to."""
    _disable_threads.set(cast(bool, IN_WORKFLOW))


async def start_clock() -> datetime:
    now = await workflow_context().now()
    _origin.set(now - timedelta(seconds=asyncio.get_running_loop().time()))
    return now


def read_clock() -> datetime:
    """In a workflow, the same on every pass."""
    if IN_WORKFLOW and (origin := _origin.get()):
        return origin + timedelta(seconds=asyncio.get_running_loop().time())
    return datetime.now(UTC)


class _AttemptsThread(Executor):
    """A sync tool gets the connection that a sync step would: it is cleaned up, and is in the attempt's transaction."""

    def __init__(self, atomic: bool) -> None:
        self._atomic = atomic

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        call = sync_to_async(partial(_in_savepoint, fn) if self._atomic else fn)
        return asyncio.run_coroutine_threadsafe(call(*args, **kwargs), asyncio.get_running_loop())


def _in_savepoint(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """pydantic-ai makes a result of `ModelRetry` and its like, so the step commits, and the tool is called again."""
    with transaction.atomic(Run.objects.all().db):
        try:
            return fn(*args, **kwargs)
        except CallDeferred as error:
            # It has handed its work on, and is not called again.
            deferred = error
    raise deferred


@contextmanager
def in_step(*, atomic: bool) -> Iterator[None]:
    # A tool's events must reach the workflow with its result, as on a replay, and not live from another thread.
    _UNIT_BODIES_RUN_HERE.set(None)
    with Agent.using_thread_executor(_AttemptsThread(atomic)):
        yield
