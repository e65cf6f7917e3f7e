"""`ctx`: the front of every durable primitive."""

import logging
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from random import Random
from typing import Any, Literal, NoReturn, ParamSpec, TypeVar, overload

from django.db.models import Model, Q
from django.forms import BaseForm
from django.utils.functional import cached_property

from django_durable import instants
from django_durable.calls import (
    approvals,
    children,
    events,
    fanout,
    random_numbers,
    rows,
    steps,
    subscriptions,
    timers,
    waits,
    webhooks,
)
from django_durable.calls import branches as _branches
from django_durable.calls.logger import ReplayAwareLogger
from django_durable.definition import registry
from django_durable.definition.workflows import TakesOne, TakesSeveral, Workflow, resolve
from django_durable.durations import Duration, sleep_span, timeout_span
from django_durable.errors import ChildError, PayloadError
from django_durable.names import check_name, update_token
from django_durable.replay import guard
from django_durable.replay.outcomes import Outcome
from django_durable.replay.passes import Pass

P = ParamSpec("P")
R = TypeVar("R")
K = TypeVar("K")
T = TypeVar("T")


class Context:
    """A workflow's first argument. Each call takes the next position in the run's history."""

    def __init__(self, current: Pass) -> None:
        self._pass = current
        self._latest: tuple[object, Any] = (object(), None)

    @property
    def run_id(self) -> str:
        return self._pass.run.run_id

    @cached_property
    def logger(self) -> "logging.LoggerAdapter[logging.Logger]":
        """Silent during replay, so that each line is written once."""
        return ReplayAwareLogger(self._pass)

    @overload
    def step(self, fn: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def step(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def step(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` and record its outcome. Replay returns the record, or raises the same StepError."""
        current = self._pass.admit()
        # Long histories are loops, and so call the same function again and again.
        if fn is not self._latest[0]:
            self._latest = fn, steps.plan_for(fn)
        return steps.run_step(current, "step", self._latest[1], fn, args, kwargs)

    def compensate(self, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Register an undo step. They run newest first if the run fails, or is cancelled with compensation."""
        current = self._pass.admit()
        plan = steps.plan_for(fn)
        if plan.options.cluster:
            steps.check_arguments(plan, args, kwargs)
        current.undo_steps.append(partial(steps.run_step, current, "undo", plan, fn, args, kwargs))

    def now(self) -> datetime:
        """The time when the run first came here."""
        return instants.to_datetime(self._pass.admit().once("now", "now", lambda entry, now: now))

    def uuid(self) -> "uuid.UUID":  # Unquoted, Python 3.14 would look for UUID on this method.
        """A random UUID that is the same on every replay."""
        return uuid.UUID(self._pass.admit().once("uuid", "uuid", lambda entry, now: str(uuid.uuid4())))

    def random(self) -> Random:
        """A generator of random numbers that gives the same ones on every replay. It takes no position."""
        return random_numbers.generator_for(self._pass.admit(), self._pass.branch)

    def unguarded(self) -> AbstractContextManager[None]:
        """Let the block query, connect and read the clock. It runs on every replay: use it for metrics."""
        return guard.lifted()

    def sleep(self, duration: Duration, *, name: str | None = None) -> None:
        """Suspend for a duration. A number is milliseconds."""
        timers.sleep(self._pass.admit(), _sleep_name(name), sleep_span(duration))

    def sleep_until(self, when: datetime | float, *, name: str | None = None) -> None:
        """Suspend until a datetime, or epoch milliseconds."""
        timers.sleep_until(self._pass.admit(), _sleep_name(name), timers.moment_of(when))

    @overload
    def wait_for_signal(self, token: str, *, timeout: Duration | None = None, schema: type[R]) -> R: ...
    @overload
    def wait_for_signal(self, token: str, *, timeout: Duration | None = None, schema: Any = None) -> Any: ...
    def wait_for_signal(self, token: str, *, timeout: Duration | None = None, schema: Any = None) -> Any:
        """The payload of the next signal on `token`. Raises SignalTimeoutError at the deadline."""
        return waits.wait_for_signal(self._pass.admit(), token, timeout, schema)

    @overload
    def on_update(self, name: str, *, timeout: Duration | None = None, schema: type[R]) -> R: ...
    @overload
    def on_update(self, name: str, *, timeout: Duration | None = None, schema: Any = None) -> Any: ...
    def on_update(self, name: str, *, timeout: Duration | None = None, schema: Any = None) -> Any:
        """The payload of the next accepted `update()` of this run under `name`."""
        current, name = self._pass.admit(), check_name(name, "update name")
        source = waits.Source(update_token(self.run_id, name))
        return waits.wait_for(current, "update", name, source, timeout_span(timeout), waits.schema_codec(schema))

    def wait_for_any(
        self, sources: Mapping[str, str | waits.Handle], *, timeout: Duration | None = None
    ) -> tuple[str, Any]:
        """The key and value of the first token, hook, approval, child or subscription. The others stay open."""
        return waits.wait_for_any(self._pass.admit(), sources, timeout_span(timeout))

    def subscribe(self, topic: str) -> subscriptions.Subscription:
        """Hear every `broadcast()` on `topic` from now on."""
        return subscriptions.subscribe(self._pass.admit(), check_name(topic, "topic"))

    def wait_until(
        self, model: type[Model], pk: Any, condition: Q, *, timeout: Duration | None = None, recheck: Duration = "1h"
    ) -> None:
        """Return once that row matches. Raises SignalTimeoutError at the deadline, or DoesNotExist if it is gone."""
        rows.wait_until(self._pass.admit(), model, pk, condition, timeout, recheck)

    def set_event(self, key: str, value: Any) -> None:
        """Publish a value for `get_event()`."""
        events.set_event(self._pass.admit(), check_name(key, "event key"), value)

    def webhook(self, verifier: str | None = None, *, dedupe: bool = True, raw: bool = False) -> webhooks.Hook:
        """Mint a secret URL on which this run can be called back."""
        return webhooks.mint(self._pass.admit(), verifier, dedupe, raw)

    def request_approval(
        self,
        title: str,
        *,
        details: Any = None,
        form: type[BaseForm] | None = None,
        users: Iterable[Any] = (),
        groups: Iterable[str] = (),
        permission: str | None = None,
        timeout: Duration | None = None,
        quorum: int = 1,
        exclude: Iterable[Any] = (),
    ) -> approvals.ApprovalRequest:
        """Open a request in the admin's inbox."""
        current = self._pass.admit()
        approvers = approvals.approvers_from(users, groups, permission)
        return approvals.request(current, title, details, form, approvers, timeout_span(timeout), quorum, exclude)

    @overload
    def start_child(self, workflow: Workflow[R, P], /, *args: P.args, **kwargs: P.kwargs) -> children.Child[R]: ...
    @overload
    def start_child(self, workflow: TakesOne[T, R], input: T) -> children.Child[R]: ...
    @overload
    def start_child(self, workflow: str, *args: Any, **kwargs: Any) -> children.Child[Any]: ...
    def start_child(self, workflow: Any, *args: Any, **kwargs: Any) -> children.Child[Any]:  # type: ignore[misc]
        """Start another run with these arguments, exactly once. Cancelling this run cancels it."""
        return children.start_child(self._pass.admit(), resolve(workflow), args, kwargs)

    @overload
    def map(
        self,
        workflow: TakesOne[T, R],
        inputs: Iterable[T],
        *,
        concurrency: int | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[R]: ...
    @overload
    def map(
        self,
        workflow: TakesOne[T, R],
        inputs: Iterable[T],
        *,
        concurrency: int | None = None,
        return_exceptions: bool,
    ) -> list[R | ChildError]: ...
    @overload
    def map(
        self,
        workflow: TakesSeveral[R],
        inputs: Iterable[Mapping[str, Any]],
        *,
        concurrency: int | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[R]: ...
    @overload
    def map(
        self,
        workflow: TakesSeveral[R],
        inputs: Iterable[Mapping[str, Any]],
        *,
        concurrency: int | None = None,
        return_exceptions: bool,
    ) -> list[R | ChildError]: ...
    @overload
    def map(
        self,
        workflow: str,
        inputs: Iterable[Any],
        *,
        concurrency: int | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[Any]: ...
    @overload
    def map(
        self,
        workflow: str,
        inputs: Iterable[Any],
        *,
        concurrency: int | None = None,
        return_exceptions: bool,
    ) -> list[Any]: ...
    def map(
        self,
        workflow: Any,
        inputs: Iterable[Any],
        *,
        concurrency: int | None = None,
        return_exceptions: bool = False,
    ) -> Any:
        """Run a child for each input, and return their results in input order. The first failure cancels the rest."""
        return fanout.run_map(self._pass.admit(), resolve(workflow), inputs, concurrency, return_exceptions)

    @overload
    def parallel(  # type: ignore[overload-overlap]
        self,
        branches: Mapping[K, Callable[[], R]],
        *,
        concurrency: int | None = None,
        return_exceptions: Literal[False] = False,
    ) -> dict[K, R]: ...
    @overload
    def parallel(  # type: ignore[overload-overlap]
        self,
        branches: Iterable[Callable[[], R]],
        *,
        concurrency: int | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[R]: ...
    @overload
    def parallel(  # type: ignore[overload-overlap]
        self, branches: Mapping[K, Callable[[], R]], *, concurrency: int | None = None, return_exceptions: bool
    ) -> dict[K, R | Exception]: ...
    @overload
    def parallel(
        self, branches: Iterable[Callable[[], R]], *, concurrency: int | None = None, return_exceptions: bool
    ) -> list[R | Exception]: ...
    def parallel(self, branches: Any, *, concurrency: int | None = None, return_exceptions: bool = False) -> Any:
        """Run functions side by side, and return their results in the same shape. The first error cancels the rest."""
        return _branches.parallel(self._pass.admit(), branches, concurrency, return_exceptions, _branches.call_plainly)

    def race(self, branches: Mapping[K, Callable[[], R]]) -> tuple[K, R]:
        """The key and the result of the first function to end. The others are cancelled."""
        return _branches.race(self._pass.admit(), branches, _branches.call_plainly)

    def patched(self, patch_id: str) -> bool:
        """False for a run that had already passed this point before the call was added."""
        return self._pass.admit().patched(check_name(patch_id, "patch id"))

    def continue_as_new(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Start this run afresh, on the newest version, with these arguments and an empty history."""
        current = self._pass.admit()
        workflow = registry.newest(current.run.workflow)
        try:
            text = workflow.parameters_for().encode_call_or_input(args, kwargs)
        except PayloadError:
            if current.run.has_format_3_rules:
                raise
            text = workflow.parameters.json_only.encode_call_or_input(args, kwargs)
        restart = (workflow, text)
        current.stop(Outcome("continues as new", status="pending", due_in=0, restart=restart))


def admit(ctx: Context) -> Pass:
    """For durable calls that are not methods of `ctx`, such as the builder's."""
    return ctx._pass.admit()


def _sleep_name(name: str | None) -> str:
    return "sleep" if name is None else check_name(name, "sleep's name")
