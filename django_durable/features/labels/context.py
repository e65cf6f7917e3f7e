"""This feature's methods of `ctx`."""

from collections.abc import Mapping
from typing import Any

from django_durable.engine.context import CoreContext
from django_durable.features.branches.async_context import AsyncCoreContext, Awaited, awaitable
from django_durable.features.labels import calls


class LabelContext(CoreContext):
    """`ctx.set_labels()`."""

    def set_labels(self, labels: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Add labels to the run, or change them. A value of None removes its label."""
        calls.set_labels(self._pass.check_call(), labels, more)


class AsyncLabelContext(AsyncCoreContext):
    """`ctx.set_labels()`, in an async workflow."""

    _ctx: LabelContext

    def set_labels(self, labels: Mapping[str, Any] | None = None, /, **more: Any) -> Awaited[None]:
        """Add labels to the run, or change them. A value of None removes its label."""
        return awaitable(self._loop, self._ctx.set_labels, labels, **more)
