"""Which runs have their undo steps run when they are cancelled."""

from collections.abc import Sequence
from enum import StrEnum

from django_durable.definition import registry
from django_durable.runs.run_model import Run


class Undo(StrEnum):
    """Which of the cancelled runs get one more pass, for their undo steps. The others end at once."""

    ALL = "all"
    # The runs that have registered an undo step. As before format 3, an earlier run ends at once.
    REGISTERED = "registered"
    # The runs that are already being cancelled with their undo steps.
    BEGUN = "begun"
    NONE = "none"

    @staticmethod
    def asked_by(compensate: bool | None) -> "Undo":
        """Return the meaning of `cancel(compensate=...)`."""
        if compensate is None:
            return Undo.REGISTERED
        return Undo.ALL if compensate else Undo.NONE

    def select(self, run_ids: Sequence[str]) -> Sequence[str]:
        """Return those of the locked, unfinished runs that get one more pass."""
        if self in (Undo.ALL, Undo.NONE):
            return run_ids if self is Undo.ALL else []
        columns = ("workflow", "version", "format", "status", "failed_passes", "has_undo", "cancelling")
        runs = Run.objects.filter(pk__in=run_ids).only(*columns)
        return [run.pk for run in runs if (run.cancelling if self is Undo.BEGUN else _may_have_undo_steps(run))]


def _may_have_undo_steps(run: Run) -> bool:
    if run.format < 3:
        return False
    if run.has_undo or run.cancelling:
        return True
    # A pass that is under way, or was dropped, may have done a step and not yet have registered its undo step.
    is_in_mid_pass = run.status == "running" or (run.status == "pending" and run.failed_passes > 0)
    workflow = registry.workflows.get((run.workflow, run.version))
    return is_in_mid_pass and workflow is not None and workflow.code.mentions("compensate")
