"""A workflow's own webhook: a secret URL whose callbacks are signals on an engine token."""

from typing import Any

from django_durable import conf
from django_durable.durations import Duration, timeout_span
from django_durable.engine import waits
from django_durable.engine.history import Entry
from django_durable.engine.passes import Pass
from django_durable.models import Webhook
from django_durable.names import ENGINE_PREFIX


class Hook(waits.Source):
    """What `ctx.webhook()` returns. Whoever has its `url` or `token` can call back."""

    def __init__(self, current: Pass, signal_token: str, token: str, url: str) -> None:
        super().__init__(signal_token)
        self._pass = current
        self.token = token
        self.url = url

    def wait(self, timeout: Duration | None = None, schema: Any = None) -> Any:
        """The next callback's body: JSON or a form as data, anything else as text."""
        self._pass.admit()
        codec = waits.schema_codec(schema)
        return waits.wait_for(self._pass, "callback", "webhook", self, timeout_span(timeout), codec)


def mint(current: Pass, verifier: str | None, dedupe: bool) -> Hook:
    if verifier is not None:
        conf.verifier(verifier)
    hook = Webhook(run_id=current.claim.run_id, verifier=verifier or "", dedupe=dedupe)
    url = hook.url

    def save(entry: Entry, now: int) -> list[str]:
        hook.signal_token = f"{ENGINE_PREFIX}webhook:{current.claim.derive(entry.position)}"
        hook.created_at = now
        hook.save()
        return [hook.signal_token, hook.token, url]

    return Hook(current, *current.once("webhook", "webhook", save))
