"""This feature's methods of `ctx`."""

from typing import Any, TypeVar, overload

from django_durable.durations import Duration, timeout_span
from django_durable.engine import waits
from django_durable.engine.context import CoreContext
from django_durable.features.branches.async_context import AsyncCoreContext, Awaited, awaitable
from django_durable.features.updates import calls
from django_durable.features.updates.tokens import update_token
from django_durable.names import check_name

R = TypeVar("R")


class UpdateContext(CoreContext):
    """`ctx.on_update()` and `ctx.set_event()`."""

    @overload
    def on_update(self, name: str, *, timeout: Duration | None = None, schema: type[R]) -> R: ...
    @overload
    def on_update(self, name: str, *, timeout: Duration | None = None, schema: Any = None) -> Any: ...
    def on_update(self, name: str, *, timeout: Duration | None = None, schema: Any = None) -> Any:
        """Wait for the next accepted `update()` of this run under `name`, and return its payload."""
        current = self._pass.check_call()
        name = check_name(name, "update name")
        source = waits.Source(update_token(self.run_id, name))
        return waits.wait_for(current, "update", name, source, timeout_span(timeout), waits.schema_codec(schema))

    def set_event(self, key: str, value: Any) -> None:
        """Publish a value for `get_event()`."""
        calls.set_event(self._pass.check_call(), check_name(key, "event key"), value)


class AsyncUpdateContext(AsyncCoreContext):
    """`ctx.on_update()` and `ctx.set_event()`, in an async workflow."""

    _ctx: UpdateContext

    @overload
    def on_update(self, name: str, *, timeout: Duration | None = None, schema: type[R]) -> Awaited[R]: ...
    @overload
    def on_update(self, name: str, *, timeout: Duration | None = None, schema: Any = None) -> Awaited[Any]: ...
    def on_update(self, name: str, *, timeout: Duration | None = None, schema: Any = None) -> Awaited[Any]:
        """Wait for the next accepted `update()` of this run under `name`, and return its payload."""
        return awaitable(self._loop, self._ctx.on_update, name, timeout=timeout, schema=schema)

    def set_event(self, key: str, value: Any) -> Awaited[None]:
        """Publish a value for `get_event()`."""
        return awaitable(self._loop, self._ctx.set_event, key, value)
