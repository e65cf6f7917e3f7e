"""Dismissing failures. The mark is cleared when the run's next pass ends."""

from collections.abc import Sequence

from django_durable import db
from django_durable.runs.run_model import Run


def dismiss(run_ids: Sequence[str]) -> list[str]:
    """Mark the failed runs among these as dismissed, and return the ids of the runs that this changed."""
    with db.transaction():
        rows = Run.objects.filter(pk__in=run_ids).locked().values_list("pk", "status", "acknowledged")
        found = [pk for pk, status, acknowledged in rows if status == "failed" and acknowledged != Run.DISMISSED]
        Run.objects.filter(pk__in=found).update(acknowledged=Run.DISMISSED)
    return found
