"""The values that runs publish."""

from django_durable.models import Event
from django_durable.payloads import Encoded


def publish(run_id: str, key: str, value: Encoded, now: int) -> None:
    Event.objects.bulk_create(
        [Event(run_id=run_id, key=key, value=value, set_at=now)],
        update_conflicts=True,
        unique_fields=["run", "key"],
        update_fields=["value", "set_at"],
    )
