"""Values that a run publishes."""

from typing import Any

from django_durable.payloads import UNTYPED
from django_durable.replay.passes import Pass
from django_durable.store import events


def set_event(current: Pass, key: str, value: Any) -> None:
    text = UNTYPED.encode(value, f'The event "{key}"')
    current.once("event", key, lambda entry, now: events.publish(entry.run_id, key, text, now))
