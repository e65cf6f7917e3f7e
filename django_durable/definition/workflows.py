"""The @workflow decorator."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from datetime import tzinfo
from typing import Any, Generic, Protocol, TypeVar, overload

from django_durable.definition import registry
from django_durable.definition.definitions import Definition
from django_durable.definition.limit import Limit
from django_durable.definition.timing import Overlap
from django_durable.errors import ConfigError
from django_durable.names import check_name

R = TypeVar("R", covariant=True)
T = TypeVar("T")
Validator = TypeVar("Validator", bound=Callable[[Any, Any], object])


class Workflow(Generic[R]):
    """A registered workflow. Pass it to `start()`; call it with a `ctx` to run it inside another."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.fn, updated=())
        self._definition = definition
        self.name, self.version, self.queue = definition.name, definition.version, definition.queue
        self.cron = definition.cron
        registry.register(definition)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # As in `report.cron = None`, which keeps a schedule out of a project's tests.
        if name in ("queue", "cron"):
            setattr(self._definition, name, value)

    def __call__(self, ctx: Any, *input: Any) -> R:
        result: R = self._definition.fn(ctx, *input)
        return result

    def __repr__(self) -> str:
        return f"<Workflow {self.name} v{self.version}>"

    def validator(self, name: str) -> Callable[[Validator], Validator]:
        """Register `fn(run, payload)`, which rejects an update by raising Django's ValidationError."""
        name = check_name(name, "update name")

        def register(fn: Validator) -> Validator:
            if inspect.iscoroutinefunction(fn):
                raise ConfigError(f"The validator for {name!r} is async. Use a plain def.")
            if self._definition.validators.setdefault(name, fn) is not fn:
                raise ConfigError(f"Workflow {self.name!r} already has a validator for {name!r}. Merge them.")
            return fn

        return register


class AsyncWorkflow(Workflow[R]):
    """For type checkers: its result is an `R`, but a call of it is awaited."""

    def __call__(self, ctx: Any, *input: Any) -> Coroutine[Any, Any, R]:  # type: ignore[override]
        return self._definition.fn(ctx, *input)  # type: ignore[no-any-return]


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[..., Coroutine[Any, Any, T]], /) -> AsyncWorkflow[T]: ...
    @overload
    def __call__(self, fn: Callable[..., T], /) -> Workflow[T]: ...


def resolve(workflow: Workflow[Any] | str) -> Definition:
    if isinstance(workflow, Workflow):
        return workflow._definition
    if isinstance(workflow, str):
        return registry.newest(workflow)
    raise ConfigError(f"{workflow!r} is not a workflow. Decorate it with @workflow, or pass a workflow's name.")


@overload
def workflow(fn: Callable[..., Coroutine[Any, Any, T]], /) -> AsyncWorkflow[T]: ...
@overload
def workflow(fn: Callable[..., T], /) -> Workflow[T]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    version: int = 1,
    queue: str = "default",
    cron: str | None = None,
    timezone: str | tzinfo | None = None,
    priority: int = 0,
    limit: Limit | None = None,
    overlap: Overlap = "allow",
) -> _Decorator: ...
def workflow(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    version: int = 1,
    queue: str = "default",
    cron: str | None = None,
    timezone: str | tzinfo | None = None,
    priority: int = 0,
    limit: Limit | None = None,
    overlap: Overlap = "allow",
) -> Any:
    """Register `def f(ctx)` or `def f(ctx, input)` as a workflow. It may be async."""

    def define(fn: Callable[..., Any]) -> Workflow[Any]:
        definition = Definition(
            fn,
            name=name,
            version=version,
            queue=queue,
            cron=cron,
            timezone=timezone,
            priority=priority,
            limit=limit,
            overlap=overlap,
        )
        return AsyncWorkflow(definition) if definition.is_async else Workflow(definition)

    return define if fn is None else define(fn)
