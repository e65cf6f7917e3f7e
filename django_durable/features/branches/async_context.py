"""The kernel's part of `ctx` in an async workflow."""

import logging
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from typing import Any, NoReturn, ParamSpec, TypeVar, overload

from django_durable.definition.steps import name_of
from django_durable.durations import Duration
from django_durable.engine import random_numbers, waits
from django_durable.engine.context import CoreContext, pass_of
from django_durable.engine.logger import ReplayAwareLogger
from django_durable.engine.random_numbers import ReplayedRandom
from django_durable.features.branches import awaiting
from django_durable.features.branches.event_loop import Loop

R = TypeVar("R")
P = ParamSpec("P")
Awaited = Coroutine[Any, Any, R]


def awaitable(loop: Loop, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Awaited[R]:
    """Return an awaitable that makes the durable call `fn(*args, **kwargs)`."""
    return awaiting.Call(loop, f"{fn.__name__}()", partial(fn, *args, **kwargs))


class AsyncCoreContext:
    """The kernel's calls, made awaitable. Each feature adds its own in a subclass."""

    def __init__(self, ctx: CoreContext, loop: Loop) -> None:
        self._ctx = ctx
        self._loop = loop
        self._logger = ReplayAwareLogger(ctx._pass, loop.outside)

    @property
    def tenant(self) -> str | None:
        """The key of the run's tenant, or None."""
        return self._ctx.tenant

    @property
    def run_id(self) -> str:
        """The id of this run."""
        return self._ctx.run_id

    @property
    def logger(self) -> "logging.LoggerAdapter[logging.Logger]":
        """A logger that is silent during replay, so that each line is written once."""
        return self._logger

    @overload
    def step(self, fn: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> Awaited[R]: ...
    @overload
    def step(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Awaited[R]: ...
    def step(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaited[Any]:
        """Call `fn` and record its outcome. A replay returns the recorded result, or raises the same StepError."""
        return awaiting.Call(self._loop, f"step({name_of(fn)})", partial(self._ctx.step, fn, *args, **kwargs))

    def compensate(self, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Register an undo step. Undo steps run newest first if the run fails or is cancelled."""
        self._at_once(partial(self._ctx.compensate, fn, *args, **kwargs))

    def now(self) -> Awaited[datetime]:
        """Return the time when the run first reached this call."""
        return awaitable(self._loop, self._ctx.now)

    def uuid(self) -> "Awaited[uuid.UUID]":
        """Return a random UUID that is the same on every replay."""
        return awaitable(self._loop, self._ctx.uuid)

    def random(self) -> ReplayedRandom:
        """Return a random number generator that gives the same numbers on every replay. It stores no checkpoint."""
        return random_numbers.generator_for(pass_of(self._ctx), self._loop.branch)

    def unguarded(self) -> AbstractContextManager[None]:
        """Let a `with` block query, connect and read the clock. The block runs on every replay: use it for metrics."""
        return self._ctx.unguarded()

    def sleep(self, duration: Duration, *, name: str | None = None) -> Awaited[None]:
        """Suspend for a duration. A number is milliseconds."""
        return awaitable(self._loop, self._ctx.sleep, duration, name=name)

    def sleep_until(self, when: datetime | float, *, name: str | None = None) -> Awaited[None]:
        """Suspend until a datetime, or epoch milliseconds."""
        return awaitable(self._loop, self._ctx.sleep_until, when, name=name)

    @overload
    def wait_for_signal(self, token: str, *, timeout: Duration | None = None, schema: type[R]) -> Awaited[R]: ...
    @overload
    def wait_for_signal(self, token: str, *, timeout: Duration | None = None, schema: Any = None) -> Awaited[Any]: ...
    def wait_for_signal(self, token: str, *, timeout: Duration | None = None, schema: Any = None) -> Awaited[Any]:
        """Wait for the next signal on `token`, and return its payload. Raise SignalTimeoutError at the deadline."""
        return awaitable(self._loop, self._ctx.wait_for_signal, token, timeout=timeout, schema=schema)

    def wait_for_any(
        self, sources: Mapping[str, str | waits.Handle], *, timeout: Duration | None = None
    ) -> Awaited[tuple[str, Any]]:
        """Wait for the first of several sources, and return its key and value. The others stay open."""
        return awaitable(self._loop, self._ctx.wait_for_any, sources, timeout=timeout)

    def patched(self, patch_id: str) -> bool:
        """Return True, unless the run had already passed this point before the call was added."""
        return self._at_once(partial(self._ctx.patched, patch_id))

    def continue_as_new(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Start this run afresh, on the newest version, with these arguments and an empty history."""
        self._loop.raise_unawaited_error()
        self._at_once(partial(self._ctx.continue_as_new, *args, **kwargs))
        raise AssertionError("continue_as_new() does not return.")

    def _at_once(self, work: Callable[[], R]) -> R:
        """Make a call that is not awaited. It runs outside the event loop, so that it may query."""
        return self._loop.outside(work)

    def _handle(self, kind: Callable[..., R], make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaited[R]:
        """Return an awaitable that calls `make`, and wraps the resulting handle in the async class `kind`."""
        return awaiting.Call(self._loop, f"{make.__name__}()", lambda: kind(self._loop, make(*args, **kwargs)))
