"""This feature's methods of `ctx`."""

from collections.abc import Iterable, Mapping
from typing import Any, Generic, Literal, ParamSpec, TypeVar, overload

from django_durable.definition.workflows import TakesOne, TakesSeveral, Workflow, resolve
from django_durable.durations import Duration
from django_durable.engine import waits
from django_durable.engine.context import CoreContext
from django_durable.errors import ChildError
from django_durable.features.branches.async_context import AsyncCoreContext, Awaited, awaitable
from django_durable.features.branches.event_loop import Loop
from django_durable.features.children import calls, map_calls
from django_durable.features.children.calls import Child

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)


class ChildContext(CoreContext):
    """`ctx.start_child()` and `ctx.map()`."""

    @overload
    def start_child(self, workflow: Workflow[R, P], /, *args: P.args, **kwargs: P.kwargs) -> Child[R]: ...
    @overload
    def start_child(self, workflow: TakesOne[T, R], input: T) -> Child[R]: ...
    @overload
    def start_child(self, workflow: str, *args: Any, **kwargs: Any) -> Child[Any]: ...
    def start_child(self, workflow: Any, *args: Any, **kwargs: Any) -> Child[Any]:  # type: ignore[misc]
        """Start another run with these arguments, exactly once. Cancelling this run cancels the child."""
        return calls.start_child(self._pass.check_call(), resolve(workflow), args, kwargs)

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
        return map_calls.run_map(self._pass.check_call(), resolve(workflow), inputs, concurrency, return_exceptions)


class AsyncChild(waits.Handle, Generic[R_co]):
    """The async version of `Child`."""

    def __init__(self, loop: Loop, child: Child[R_co]) -> None:
        self._copy_from(child)
        self._loop = loop
        self._child = child
        self.run_id = child.run_id

    def wait(self, timeout: Duration | None = None) -> Awaited[R_co]:
        """Wait for the child to end, and return its result. Raise ChildError if it failed or was cancelled."""
        return awaitable(self._loop, self._child.wait, timeout)


class AsyncChildContext(AsyncCoreContext):
    """`ctx.start_child()` and `ctx.map()`, in an async workflow."""

    _ctx: ChildContext

    @overload
    def start_child(self, workflow: Workflow[R, P], /, *args: P.args, **kwargs: P.kwargs) -> Awaited[AsyncChild[R]]: ...
    @overload
    def start_child(self, workflow: TakesOne[T, R], input: T) -> Awaited[AsyncChild[R]]: ...
    @overload
    def start_child(self, workflow: str, *args: Any, **kwargs: Any) -> Awaited[AsyncChild[Any]]: ...
    def start_child(self, workflow: Any, *args: Any, **kwargs: Any) -> Awaited[AsyncChild[Any]]:  # type: ignore[misc]
        """Start another run with these arguments, exactly once. Cancelling this run cancels the child."""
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
        """Run a child for each input, and return their results in input order. The first failure cancels the rest."""
        return awaitable(
            self._loop, self._ctx.map, workflow, inputs, concurrency=concurrency, return_exceptions=return_exceptions
        )
