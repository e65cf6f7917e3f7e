"""Released migrations import this module, so it must not move."""

from django_durable.features.webhooks.models import new_token

__all__ = ["new_token"]
