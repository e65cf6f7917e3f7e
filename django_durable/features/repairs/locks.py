"""Locking a run for a repair."""

from django_durable.features.children.tokens import MAP_PREFIX
from django_durable.names import check_name
from django_durable.runs.run_model import Run


def lock_for_repair(run_id: str) -> Run:
    """With its parent, if that counts it in a map."""
    member = Run.objects.filter(pk=check_name(run_id, "run id"), parent_token__startswith=MAP_PREFIX)
    if parent := member.values_list("parent", flat=True).first():
        Run.objects.filter(pk=parent).lock_unfinished()
    return Run.objects.locked().named(run_id)
