"""Keeps runs within reach of `forget()` when they have no parent, or are about to lose it."""

from collections.abc import Collection

from django_durable.runs.batches import batches
from django_durable.runs.run_model import Run
from django_durable.runs.subject_model import SubjectLink, linked_subjects
from django_durable.runs.subjects import SubjectKey


def pass_on_subjects(run_ids: Collection[str]) -> None:
    """Link the children that these runs are about to lose to the subjects of all their ancestors."""
    children = Run.unscoped.filter(parent__in=run_ids).exclude(pk__in=run_ids)
    for parent_id in set(children.order_by().values_list("parent", flat=True).distinct()):
        keys = subjects_with_ancestors(parent_id)
        child_ids = list(children.filter(parent=parent_id).values_list("pk", flat=True)) if keys else []
        _link_inherited(child_ids, keys)


def inherit_subjects(run_id: str, source_id: str) -> None:
    """Link a run to the subjects of the run that caused it, and of that run's ancestors."""
    _link_inherited([run_id], subjects_with_ancestors(source_id))


def _link_inherited(run_ids: list[str], keys: set[SubjectKey]) -> None:
    for batch in batches(run_ids):
        SubjectLink.objects.bulk_create(
            SubjectLink(**key._asdict(), run_id=each, is_inherited=True) for each in batch for key in keys
        )


def subjects_with_ancestors(run_id: str | None) -> set[SubjectKey]:
    """Return the subjects of a run and of its ancestors."""
    keys: set[SubjectKey] = set()
    while run_id is not None:
        keys.update(linked_subjects(run=run_id))
        row = Run.unscoped.filter(pk=run_id).values_list("parent", *SubjectKey._fields).first()
        run_id, *own = row or [None]
        if any(own):
            keys.add(SubjectKey(*own))
    return keys
