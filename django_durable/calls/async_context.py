"""`ctx` in an async workflow. Each method is `Context`'s own, made awaitable."""

import logging
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from typing import Any, Generic, Literal, NoReturn, ParamSpec, TypeVar, overload

from django.db.models import Model, Q
from django.forms import BaseForm

from django_durable.calls import approvals, awaiting, children, random_numbers, subscriptions, waits, webhooks
from django_durable.calls import branches as _branches
from django_durable.calls.context import Context, admit
from django_durable.calls.logger import ReplayAwareLogger
from django_durable.calls.random_numbers import ReplayedRandom
from django_durable.definition.steps import name_of
from django_durable.definition.workflows import TakesOne, TakesSeveral, Workflow
from django_durable.durations import Duration
from django_durable.errors import ChildError
from django_durable.replay.loop import Loop

P = ParamSpec("P")
R = TypeVar("R")
K = TypeVar("K")
T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)
Awaited = Coroutine[Any, Any, R]
Body = Callable[[], Awaitable[R]]


def _later(loop: Loop, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Awaited[R]:
    return awaiting.Call(loop, f"{fn.__name__}()", partial(fn, *args, **kwargs))


class AsyncHook(waits.Handle):
    def __init__(self, loop: Loop, hook: webhooks.Hook) -> None:
        self._stand_for(hook)
        self._loop, self._hook = loop, hook
        self.token, self.url = hook.token, hook.url

    def wait(self, timeout: Duration | None = None, schema: Any = None) -> Awaited[Any]:
        return _later(self._loop, self._hook.wait, timeout, schema)


class AsyncApprovalRequest(waits.Handle):
    def __init__(self, loop: Loop, approval: approvals.ApprovalRequest) -> None:
        self._stand_for(approval)
        self._loop, self._approval = loop, approval
        self.id = approval.id

    @property
    def url(self) -> str:
        return self._approval.url

    @property
    def site_url(self) -> str:
        return self._approval.site_url

    def escalate(self, *, users: Iterable[Any] = (), groups: Iterable[str] = ()) -> Awaited[None]:
        return _later(self._loop, self._approval.escalate, users=users, groups=groups)

    def wait(self, timeout: Duration | None = None) -> Awaited[approvals.Decision]:
        return _later(self._loop, self._approval.wait, timeout)

    def close(self) -> Awaited[approvals.Decision | None]:
        return _later(self._loop, self._approval.close)


class AsyncSubscription(waits.Handle):
    def __init__(self, loop: Loop, subscription: subscriptions.Subscription) -> None:
        self._stand_for(subscription)
        self._loop, self._subscription = loop, subscription
        self.topic = subscription.topic

    def wait(self, timeout: Duration | None = None, schema: Any = None) -> Awaited[Any]:
        return _later(self._loop, self._subscription.wait, timeout, schema)


class AsyncChild(waits.Handle, Generic[R_co]):
    def __init__(self, loop: Loop, child: children.Child[R_co]) -> None:
        self._stand_for(child)
        self._loop, self._child = loop, child
        self.run_id = child.run_id

    def wait(self, timeout: Duration | None = None) -> Awaited[R_co]:
        return _later(self._loop, self._child.wait, timeout)


class AsyncContext:
    """An async workflow's first argument. The calls that take a position are awaited."""

    def __init__(self, ctx: Context, loop: Loop) -> None:
        self._ctx = ctx
        self._loop = loop
        self._logger = ReplayAwareLogger(ctx._pass, loop.outside)

    @property
    def run_id(self) -> str:
        return self._ctx.run_id

    @property
    def logger(self) -> "logging.LoggerAdapter[logging.Logger]":
        return self._logger

    @overload
    def step(self, fn: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> Awaited[R]: ...
    @overload
    def step(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Awaited[R]: ...
    def step(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaited[Any]:
        return awaiting.Call(self._loop, f"step({name_of(fn)})", partial(self._ctx.step, fn, *args, **kwargs))

    def compensate(self, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._at_once(partial(self._ctx.compensate, fn, *args, **kwargs))

    def now(self) -> Awaited[datetime]:
        return _later(self._loop, self._ctx.now)

    def uuid(self) -> "Awaited[uuid.UUID]":
        return _later(self._loop, self._ctx.uuid)

    def random(self) -> ReplayedRandom:
        return random_numbers.generator_for(admit(self._ctx), self._loop.branch)

    def unguarded(self) -> AbstractContextManager[None]:
        return self._ctx.unguarded()

    def sleep(self, duration: Duration, *, name: str | None = None) -> Awaited[None]:
        return _later(self._loop, self._ctx.sleep, duration, name=name)

    def sleep_until(self, when: datetime | float, *, name: str | None = None) -> Awaited[None]:
        return _later(self._loop, self._ctx.sleep_until, when, name=name)

    @overload
    def wait_for_signal(self, token: str, *, timeout: Duration | None = None, schema: type[R]) -> Awaited[R]: ...
    @overload
    def wait_for_signal(self, token: str, *, timeout: Duration | None = None, schema: Any = None) -> Awaited[Any]: ...
    def wait_for_signal(self, token: str, *, timeout: Duration | None = None, schema: Any = None) -> Awaited[Any]:
        return _later(self._loop, self._ctx.wait_for_signal, token, timeout=timeout, schema=schema)

    @overload
    def on_update(self, name: str, *, timeout: Duration | None = None, schema: type[R]) -> Awaited[R]: ...
    @overload
    def on_update(self, name: str, *, timeout: Duration | None = None, schema: Any = None) -> Awaited[Any]: ...
    def on_update(self, name: str, *, timeout: Duration | None = None, schema: Any = None) -> Awaited[Any]:
        return _later(self._loop, self._ctx.on_update, name, timeout=timeout, schema=schema)

    def wait_for_any(
        self, sources: Mapping[str, str | waits.Handle], *, timeout: Duration | None = None
    ) -> Awaited[tuple[str, Any]]:
        return _later(self._loop, self._ctx.wait_for_any, sources, timeout=timeout)

    def subscribe(self, topic: str) -> Awaited[AsyncSubscription]:
        return self._handle(AsyncSubscription, self._ctx.subscribe, topic)

    def wait_until(
        self, model: type[Model], pk: Any, condition: Q, *, timeout: Duration | None = None, recheck: Duration = "1h"
    ) -> Awaited[None]:
        return _later(self._loop, self._ctx.wait_until, model, pk, condition, timeout=timeout, recheck=recheck)

    def set_event(self, key: str, value: Any) -> Awaited[None]:
        return _later(self._loop, self._ctx.set_event, key, value)

    def webhook(self, verifier: str | None = None, *, dedupe: bool = True, raw: bool = False) -> Awaited[AsyncHook]:
        return self._handle(AsyncHook, self._ctx.webhook, verifier, dedupe=dedupe, raw=raw)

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
    ) -> Awaited[AsyncApprovalRequest]:
        who = {"users": users, "groups": groups, "permission": permission, "quorum": quorum, "exclude": exclude}
        request = self._ctx.request_approval
        return self._handle(AsyncApprovalRequest, request, title, details=details, form=form, timeout=timeout, **who)

    @overload
    def start_child(self, workflow: Workflow[R, P], /, *args: P.args, **kwargs: P.kwargs) -> Awaited[AsyncChild[R]]: ...
    @overload
    def start_child(self, workflow: TakesOne[T, R], input: T) -> Awaited[AsyncChild[R]]: ...
    @overload
    def start_child(self, workflow: str, *args: Any, **kwargs: Any) -> Awaited[AsyncChild[Any]]: ...
    def start_child(self, workflow: Any, *args: Any, **kwargs: Any) -> Awaited[AsyncChild[Any]]:  # type: ignore[misc]
        return self._handle(AsyncChild, self._ctx.start_child, workflow, *args, **kwargs)

    @overload
    def map(
        self,
        workflow: TakesOne[T, R],
        inputs: Iterable[T],
        *,
        concurrency: int | None = None,
        return_exceptions: Literal[False] = False,
    ) -> Awaited[list[R]]: ...
    @overload
    def map(
        self,
        workflow: TakesOne[T, R],
        inputs: Iterable[T],
        *,
        concurrency: int | None = None,
        return_exceptions: bool,
    ) -> Awaited[list[R | ChildError]]: ...
    @overload
    def map(
        self,
        workflow: TakesSeveral[R],
        inputs: Iterable[Mapping[str, Any]],
        *,
        concurrency: int | None = None,
        return_exceptions: Literal[False] = False,
    ) -> Awaited[list[R]]: ...
    @overload
    def map(
        self,
        workflow: TakesSeveral[R],
        inputs: Iterable[Mapping[str, Any]],
        *,
        concurrency: int | None = None,
        return_exceptions: bool,
    ) -> Awaited[list[R | ChildError]]: ...
    @overload
    def map(
        self,
        workflow: str,
        inputs: Iterable[Any],
        *,
        concurrency: int | None = None,
        return_exceptions: Literal[False] = False,
    ) -> Awaited[list[Any]]: ...
    @overload
    def map(
        self,
        workflow: str,
        inputs: Iterable[Any],
        *,
        concurrency: int | None = None,
        return_exceptions: bool,
    ) -> Awaited[list[Any]]: ...
    def map(
        self,
        workflow: Any,
        inputs: Iterable[Any],
        *,
        concurrency: int | None = None,
        return_exceptions: bool = False,
    ) -> Any:
        return _later(
            self._loop, self._ctx.map, workflow, inputs, concurrency=concurrency, return_exceptions=return_exceptions
        )

    @overload
    def parallel(  # type: ignore[overload-overlap]
        self,
        branches: Mapping[K, Body[R]],
        *,
        concurrency: int | None = None,
        return_exceptions: Literal[False] = False,
    ) -> Awaited[dict[K, R]]: ...
    @overload
    def parallel(  # type: ignore[overload-overlap]
        self, branches: Iterable[Body[R]], *, concurrency: int | None = None, return_exceptions: Literal[False] = False
    ) -> Awaited[list[R]]: ...
    @overload
    def parallel(  # type: ignore[overload-overlap]
        self, branches: Mapping[K, Body[R]], *, concurrency: int | None = None, return_exceptions: bool
    ) -> Awaited[dict[K, R | Exception]]: ...
    @overload
    def parallel(
        self, branches: Iterable[Body[R]], *, concurrency: int | None = None, return_exceptions: bool
    ) -> Awaited[list[R | Exception]]: ...
    def parallel(self, branches: Any, *, concurrency: int | None = None, return_exceptions: bool = False) -> Any:
        return self._group(_branches.parallel, branches, concurrency, return_exceptions)

    def race(self, branches: Mapping[K, Body[R]]) -> Awaited[tuple[K, R]]:
        return self._group(_branches.race, branches)

    def patched(self, patch_id: str) -> bool:
        return self._at_once(partial(self._ctx.patched, patch_id))

    def continue_as_new(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._loop.raise_unawaited_error()
        self._at_once(partial(self._ctx.continue_as_new, *args, **kwargs))
        raise AssertionError("continue_as_new() does not return.")

    def _at_once(self, work: Callable[[], R]) -> R:
        return self._loop.outside(work)

    def _handle(self, kind: Callable[..., R], make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaited[R]:
        return awaiting.Call(self._loop, f"{make.__name__}()", lambda: kind(self._loop, make(*args, **kwargs)))

    def _group(self, fn: Callable[..., R], *args: Any) -> Awaited[R]:
        call = partial(awaiting.call_as_task, self._loop)
        return awaiting.Call(self._loop, f"{fn.__name__}()", lambda: fn(admit(self._ctx), *args, call), unwinds=True)
