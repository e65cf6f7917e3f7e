"""Released migrations import this module, so it must not move."""

from django_durable.db.fields import InstantField, JSONTextField

__all__ = ["InstantField", "JSONTextField"]
