"""Values that a run publishes."""

from typing import Any

from django_durable.engine.history import Entry
from django_durable.engine.passes import Pass
from django_durable.models import Event
from django_durable.payloads import UNTYPED


def set_event(current: Pass, key: str, value: Any) -> None:
    text = UNTYPED.encode(value, f'The event "{key}"')

    def save(entry: Entry, now: int) -> None:
        Event.objects.bulk_create(
            [Event(run_id=entry.run_id, key=key, value=text, set_at=now)],
            update_conflicts=True,
            unique_fields=["run", "key"],
            update_fields=["value", "set_at"],
        )

    current.once("event", key, save)
