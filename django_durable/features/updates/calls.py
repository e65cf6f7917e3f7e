"""`ctx.set_event()`: storing the values that a run publishes."""

from typing import Any

from django_durable.engine.passes import Pass
from django_durable.features.updates.models import Event
from django_durable.payloads import Encoded, to_plain_json


def publish(run_id: str, key: str, value: Encoded, now: int) -> None:
    """Insert the run's event, or replace its value."""
    Event.objects.bulk_create(
        [Event(run_id=run_id, key=key, value=value, set_at=now)],
        update_conflicts=True,
        unique_fields=["run", "key"],
        update_fields=["value", "set_at"],
    )


def set_event(current: Pass, key: str, value: Any) -> None:
    """Publish the value under a checkpoint, so that a replay does not publish it again."""
    text = to_plain_json(value, f'The event "{key}"')
    current.once("event", key, lambda entry, now: publish(entry.run_id, key, text, now))
