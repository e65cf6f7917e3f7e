"""Deleting all that is stored about one object."""

from django_durable import db
from django_durable.models import Checkpoint, Run, SignalReceipt
from django_durable.names import ENGINE_PREFIX
from django_durable.store import endings
from django_durable.store.families import batches, lock_with_descendants


def forget(subject_type: str, subject_id: str) -> int:
    """Returns how many runs were deleted, descendants included. The object itself may be gone."""
    with db.transaction():
        runs = lock_with_descendants(Run.objects.filter(subject_type=subject_type, subject_id=subject_id))
        endings.cancel_families([pk for pk, is_unfinished in runs.items() if is_unfinished], compensate=False)
        # Children first, or each batch would rewrite the next one's rows.
        for ids in batches(list(reversed(runs))):
            own_tokens = Checkpoint.objects.filter(run__in=ids, token__startswith=ENGINE_PREFIX).values("token")
            SignalReceipt.objects.filter(token__in=own_tokens).delete()
            Run.objects.filter(pk__in=ids).only("pk").delete()
    return len(runs)
