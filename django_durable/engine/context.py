"""The kernel's part of `ctx`: steps, sleeps, signals, patches and `continue_as_new`."""

import logging
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from random import Random
from typing import Any, NoReturn, ParamSpec, TypeVar, overload

from django.utils.functional import cached_property

from django_durable import instants, waiting
from django_durable.definition import registry
from django_durable.durations import Duration, sleep_span, timeout_span
from django_durable.engine import random_numbers, tenant_scope, timers, waits
from django_durable.engine.logger import ReplayAwareLogger
from django_durable.engine.outcomes import Outcome
from django_durable.engine.passes import Pass
from django_durable.engine.steps import calls
from django_durable.errors import PayloadError
from django_durable.names import check_name

P = ParamSpec("P")
R = TypeVar("R")


class CoreContext:
    """The calls that the kernel provides. Each feature adds its own in a subclass."""

    def __init__(self, current: Pass) -> None:
        self._pass = current
        # The latest step function and its plan.
        self._latest_plan: tuple[object, Any] = (object(), None)

    @property
    def run_id(self) -> str:
        """The id of this run."""
        return self._pass.run.run_id

    @property
    def tenant(self) -> str | None:
        """The key of the run's tenant, or None."""
        return self._pass.run.tenant

    @cached_property
    def logger(self) -> "logging.LoggerAdapter[logging.Logger]":
        """A logger that is silent during replay, so that each line is written once."""
        return ReplayAwareLogger(self._pass)

    @overload
    def step(self, fn: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def step(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def step(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` and record its outcome. A replay returns the recorded result, or raises the same StepError."""
        current = self._pass.check_call()
        # Reuse the latest plan: long histories are loops, which call the same function again and again.
        if fn is not self._latest_plan[0]:
            self._latest_plan = fn, calls.plan_for(fn)
        return calls.run_step(current, "step", self._latest_plan[1], fn, args, kwargs)

    def compensate(self, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Register an undo step. Undo steps run newest first if the run fails or is cancelled."""
        current = self._pass.check_call()
        plan = calls.plan_for(fn)
        if plan.options.cluster:
            calls.check_arguments(plan, args, kwargs)
        current.add_undo_step(partial(calls.run_step, current, "undo", plan, fn, args, kwargs))

    def now(self) -> datetime:
        """Return the time when the run first reached this call."""
        return instants.to_datetime(self._pass.check_call().once("now", "now", lambda entry, now: now))

    def uuid(self) -> "uuid.UUID":  # Unquoted, Python 3.14 would look for UUID on this method.
        """Return a random UUID that is the same on every replay."""
        return uuid.UUID(self._pass.check_call().once("uuid", "uuid", lambda entry, now: str(uuid.uuid4())))

    def random(self) -> Random:
        """Return a random number generator that gives the same numbers on every replay. It stores no checkpoint."""
        return random_numbers.generator_for(self._pass.check_call(), self._pass.branch)

    def unguarded(self) -> AbstractContextManager[None]:
        """Let a `with` block query, connect and read the clock. The block runs on every replay: use it for metrics."""
        waiting.require_own_thread()
        return tenant_scope.unguarded(self._pass)

    def sleep(self, duration: Duration, *, name: str | None = None) -> None:
        """Suspend for a duration. A number is milliseconds."""
        timers.sleep(self._pass.check_call(), _sleep_name(name), sleep_span(duration))

    def sleep_until(self, when: datetime | float, *, name: str | None = None) -> None:
        """Suspend until a datetime, or epoch milliseconds."""
        timers.sleep_until(self._pass.check_call(), _sleep_name(name), timers.moment_of(when))

    @overload
    def wait_for_signal(self, token: str, *, timeout: Duration | None = None, schema: type[R]) -> R: ...
    @overload
    def wait_for_signal(self, token: str, *, timeout: Duration | None = None, schema: Any = None) -> Any: ...
    def wait_for_signal(self, token: str, *, timeout: Duration | None = None, schema: Any = None) -> Any:
        """Wait for the next signal on `token`, and return its payload. Raise SignalTimeoutError at the deadline."""
        return waits.wait_for_signal(self._pass.check_call(), token, timeout, schema)

    def wait_for_any(
        self, sources: Mapping[str, str | waits.Handle], *, timeout: Duration | None = None
    ) -> tuple[str, Any]:
        """Wait for the first of several sources, and return its key and value. The others stay open.

        A source is a token, a webhook, an approval, a child or a subscription.
        """
        return waits.wait_for_any(self._pass.check_call(), sources, timeout_span(timeout))

    def patched(self, patch_id: str) -> bool:
        """Return True, unless the run had already passed this point before the call was added."""
        return self._pass.check_call().patched(check_name(patch_id, "patch id"))

    def continue_as_new(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Start this run afresh, on the newest version, with these arguments and an empty history."""
        current = self._pass.check_call()
        workflow = registry.newest(current.run.workflow)
        try:
            text = workflow.parameters_for().encode_call_or_input(args, kwargs)
        except PayloadError:
            if current.run.has_format_3_rules:
                raise
            text = workflow.parameters.json_only.encode_call_or_input(args, kwargs)
        current.stop(Outcome("continues as new", status="pending", due_in=0, continuation=(workflow, text)))


def pass_of(ctx: CoreContext) -> Pass:
    """Check that a durable call is allowed here, and return the pass. For calls that are not methods of `ctx`."""
    return ctx._pass.check_call()


def _sleep_name(name: str | None) -> str:
    return "sleep" if name is None else check_name(name, "sleep's name")
