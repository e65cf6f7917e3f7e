"""This feature's methods of `ctx`."""

from typing import Any

from django.db.models import Model, Q

from django_durable.durations import Duration
from django_durable.engine.context import CoreContext
from django_durable.features.branches.async_context import AsyncCoreContext, Awaited, awaitable
from django_durable.features.rows import calls


class RowContext(CoreContext):
    """`ctx.wait_until()`."""

    def wait_until(
        self,
        model: type[Model],
        pk: Any,
        condition: Q,
        *,
        timeout: Duration | None = None,
        recheck: Duration | None = None,
    ) -> None:
        """Return once the row matches. Raise SignalTimeoutError at the deadline, or DoesNotExist if the row is gone."""
        calls.wait_until(self._pass.check_call(), model, pk, condition, timeout, recheck)


class AsyncRowContext(AsyncCoreContext):
    """`ctx.wait_until()`, in an async workflow."""

    _ctx: RowContext

    def wait_until(
        self,
        model: type[Model],
        pk: Any,
        condition: Q,
        *,
        timeout: Duration | None = None,
        recheck: Duration | None = None,
    ) -> Awaited[None]:
        """Return once the row matches. Raise SignalTimeoutError at the deadline, or DoesNotExist if the row is gone."""
        return awaitable(self._loop, self._ctx.wait_until, model, pk, condition, timeout=timeout, recheck=recheck)
