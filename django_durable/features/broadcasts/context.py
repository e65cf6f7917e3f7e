"""This feature's methods of `ctx`."""

from typing import Any

from django_durable.durations import Duration
from django_durable.engine import waits
from django_durable.engine.context import CoreContext
from django_durable.features.branches.async_context import AsyncCoreContext, Awaited, awaitable
from django_durable.features.branches.event_loop import Loop
from django_durable.features.broadcasts import calls
from django_durable.features.broadcasts.calls import Subscription
from django_durable.names import check_name


class BroadcastContext(CoreContext):
    """`ctx.subscribe()`."""

    def subscribe(self, topic: str) -> Subscription:
        """Receive every `broadcast()` on `topic` from now on."""
        return calls.subscribe(self._pass.check_call(), check_name(topic, "topic"))


class AsyncSubscription(waits.Handle):
    """The async version of `Subscription`."""

    def __init__(self, loop: Loop, subscription: Subscription) -> None:
        self._copy_from(subscription)
        self._loop = loop
        self._subscription = subscription
        self.topic = subscription.topic

    def wait(self, timeout: Duration | None = None, schema: Any = None) -> Awaited[Any]:
        """Return the payload of the oldest broadcast that this run has not read, waiting for one if need be."""
        return awaitable(self._loop, self._subscription.wait, timeout, schema)


class AsyncBroadcastContext(AsyncCoreContext):
    """`ctx.subscribe()`, in an async workflow."""

    _ctx: BroadcastContext

    def subscribe(self, topic: str) -> Awaited[AsyncSubscription]:
        """Receive every `broadcast()` on `topic` from now on."""
        return self._handle(AsyncSubscription, self._ctx.subscribe, topic)
