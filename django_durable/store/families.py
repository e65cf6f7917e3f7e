"""Locking runs together with their relatives, parents first."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from django_durable.models import Run
from django_durable.models.run import RunQuerySet
from django_durable.names import MAP_PREFIX, check_name

T = TypeVar("T")

_BATCH = 500


def batches(items: Sequence[T], size: int = _BATCH) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def lock_for_repair(run_id: str) -> Run:
    """With its parent, if that counts it in a map."""
    member = Run.objects.filter(pk=check_name(run_id, "run id"), parent_token__startswith=MAP_PREFIX)
    if parent := member.values_list("parent", flat=True).first():
        Run.objects.filter(pk=parent).lock_unfinished()
    return Run.objects.locked().named(run_id)


def lock_with_descendants(runs: RunQuerySet) -> dict[str, bool]:
    """For each, whether it is unfinished. One that has ended may have left children running."""
    found: dict[str, bool] = {}
    level = [runs]
    while rows := [row for each in level for row in each.locked().values_list("pk", "ended_at")]:
        found.update((pk, ended_at is None) for pk, ended_at in rows)
        level = [Run.objects.filter(parent__in=batch) for batch in batches([pk for pk, _ in rows])]
    return found
