"""The forms that the admin has acted on, so that one which is sent again does nothing."""

from django_durable.names import ENGINE_PREFIX
from django_durable.signals import signal_sql
from django_durable.signals.models import SignalReceipt

# No signal can be sent on it, so its receipts are the admin's alone.
_TOKEN = f"{ENGINE_PREFIX}admin"


def is_first(key: str) -> bool:
    """Use up the key, unless the caller's transaction is rolled back. A second sender waits here for the first."""
    return bool(signal_sql.keep_receipt(token=_TOKEN, key=key))


def was_made(key: str) -> bool:
    return SignalReceipt.objects.filter(token=_TOKEN, idempotency_key=key).exists()
