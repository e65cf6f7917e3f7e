"""This feature's methods of `ctx`."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, TypeVar, overload

from django_durable.engine.context import CoreContext, pass_of
from django_durable.features.branches import awaiting, groups
from django_durable.features.branches.async_context import AsyncCoreContext, Awaited

R = TypeVar("R")
K = TypeVar("K")


class BranchContext(CoreContext):
    """`ctx.parallel()` and `ctx.race()`."""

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
        """Run functions side by side, and return their results as a list or dict. The first error cancels the rest."""
        return groups.parallel(self._pass.check_call(), branches, concurrency, return_exceptions, groups.call_plainly)

    def race(self, branches: Mapping[K, Callable[[], R]]) -> tuple[K, R]:
        """Run functions side by side, and return the key and result of the first to end. The others are cancelled."""
        return groups.race(self._pass.check_call(), branches, groups.call_plainly)


Body = Callable[[], Awaitable[R]]


class AsyncBranchContext(AsyncCoreContext):
    """`ctx.parallel()` and `ctx.race()`, in an async workflow."""

    _ctx: BranchContext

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
        """Run functions side by side, and return their results as a list or dict. The first error cancels the rest."""
        return self._group(groups.parallel, branches, concurrency, return_exceptions)

    def race(self, branches: Mapping[K, Body[R]]) -> Awaited[tuple[K, R]]:
        """Run functions side by side, and return the key and result of the first to end. The others are cancelled."""
        return self._group(groups.race, branches)

    def _group(self, fn: Callable[..., R], *args: Any) -> Awaited[R]:
        """Return an awaitable for `groups.parallel` or `groups.race`, which runs each branch as a task."""
        call = partial(awaiting.call_as_task, self._loop)
        return awaiting.Call(self._loop, f"{fn.__name__}()", lambda: fn(pass_of(self._ctx), *args, call), unwinds=True)
