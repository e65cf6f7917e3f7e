"""`ctx.set_event()`: storing the values that a run publishes."""

from typing import Any

from django_durable.engine.passes import Pass
from django_durable.features.updates import events
from django_durable.payloads import to_plain_json


def set_event(current: Pass, key: str, value: Any) -> None:
    """Publish the value under a checkpoint, so that a replay does not publish it again."""
    text = to_plain_json(value, f'The event "{key}"')
    current.once("event", key, lambda entry, now: events.publish(entry.run_id, entry.position, key, text, now))
