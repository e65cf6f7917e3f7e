"""Values that a run publishes."""

from typing import Any

from django_durable.payloads import to_plain_json
from django_durable.replay.passes import Pass
from django_durable.store import events


def set_event(current: Pass, key: str, value: Any) -> None:
    text = to_plain_json(value, f'The event "{key}"')
    current.once("event", key, lambda entry, now: events.publish(entry.run_id, key, text, now))
