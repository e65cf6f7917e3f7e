"""A workflow's subscription to a topic: broadcasts are signals on an engine token of its own."""

from typing import Any

from django_durable.durations import Duration, timeout_span
from django_durable.engine import waits
from django_durable.engine.passes import Pass
from django_durable.features.broadcasts import store


class Subscription(waits.Handle):
    """What `ctx.subscribe()` returns."""

    def __init__(self, current: Pass, topic: str, token: str) -> None:
        super().__init__(current, waits.Source(token))
        self.topic = topic

    def wait(self, timeout: Duration | None = None, schema: Any = None) -> Any:
        """The payload of the oldest broadcast that this run has not read."""
        self._pass.check_call()
        codec = waits.schema_codec(schema)
        return waits.wait_for(self._pass, "broadcast", self.topic, self._source, timeout_span(timeout), codec)


def subscribe(current: Pass, topic: str) -> Subscription:
    token = current.once("subscription", topic, lambda entry, now: store.subscribe(entry.run_id, topic, now))
    return Subscription(current, topic, token)
