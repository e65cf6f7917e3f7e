"""Why a failed run needs no attention. The end of its next pass takes the excuse away."""

import json
from collections.abc import Sequence

from django_durable import db
from django_durable.models import Run
from django_durable.names import CHILD_PREFIX


def dismiss(run_ids: Sequence[str]) -> list[str]:
    """Returns those of them that had failed, and were not yet dismissed."""
    with db.transaction():
        failed = Run.objects.filter(pk__in=run_ids).locked().values_list("pk", "status", "excused")
        found = [pk for pk, status, excused in failed if status == "failed" and excused != Run.DISMISSED]
        Run.objects.filter(pk__in=found).update(excused=Run.DISMISSED)
    return found


def pass_to_parent(run_ids: Sequence[str]) -> None:
    """Their parent has been told. It either handles their failure, or fails and needs attention itself."""
    if run_ids:
        # A child that someone has locked is being retried or deleted, and its parent's pass must not wait for that.
        free = Run.objects.filter(pk__in=run_ids).locked(skip=True).values_list("pk", "status", "excused")
        failed = [pk for pk, status, excused in free if status == "failed" and not excused]
        Run.objects.filter(pk__in=failed).update(excused=Run.PASSED_ON)


def note_taken(token: str, payload: str) -> None:
    """A run has taken this signal, which may be a child's report."""
    if (
        token.startswith(CHILD_PREFIX)
        and (report := json.JSONDecoder().raw_decode(payload, 1)[0])["status"] == "failed"
    ):
        pass_to_parent([report["run_id"]])
