"""Released migrations import this module, so it must not move."""

from django_durable.features.limits.models import leave_for_admission

__all__ = ["leave_for_admission"]
