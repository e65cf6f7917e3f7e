"""This feature's methods of `ctx`."""

from typing import Any

from django_durable.durations import Duration
from django_durable.engine import waits
from django_durable.engine.context import CoreContext
from django_durable.features.branches.async_context import AsyncCoreContext, Awaited, awaitable
from django_durable.features.branches.event_loop import Loop
from django_durable.features.webhooks import calls
from django_durable.features.webhooks.calls import Hook


class WebhookContext(CoreContext):
    """`ctx.webhook()`."""

    def webhook(self, verifier: str | None = None, *, dedupe: bool | None = None, raw: bool = False) -> Hook:
        """Mint a secret URL on which this run can be called back."""
        return calls.mint(self._pass.check_call(), verifier, dedupe, raw)


class AsyncHook(waits.Handle):
    """The async version of `Hook`."""

    def __init__(self, loop: Loop, hook: Hook) -> None:
        self._copy_from(hook)
        self._loop = loop
        self._hook = hook
        self.token = hook.token
        self.url = hook.url

    def wait(self, timeout: Duration | None = None, schema: Any = None) -> Awaited[Any]:
        """Wait for the next callback, and return its body: JSON or a form as data, and anything else as text."""
        return awaitable(self._loop, self._hook.wait, timeout, schema)


class AsyncWebhookContext(AsyncCoreContext):
    """`ctx.webhook()`, in an async workflow."""

    _ctx: WebhookContext

    def webhook(
        self, verifier: str | None = None, *, dedupe: bool | None = None, raw: bool = False
    ) -> Awaited[AsyncHook]:
        """Mint a secret URL on which this run can be called back."""
        return self._handle(AsyncHook, self._ctx.webhook, verifier, dedupe=dedupe, raw=raw)
