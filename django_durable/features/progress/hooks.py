"""The hooks through which the kernel calls saved progress."""

from collections.abc import Mapping

from django_durable.db.dialects import Dialect
from django_durable.engine.history import Entry
from django_durable.engine.hooks import ProgressStore, StepProgress
from django_durable.engine.passes import Pass
from django_durable.features.progress.models import SavedProgress
from django_durable.features.progress.store import HAS_PROGRESS, CallProgress
from django_durable.names import digest
from django_durable.runs.batches import batches
from django_durable.runs.hooks import RunHooks
from django_durable.runs.leases import Snapshot
from django_durable.runs.truncation import Truncation


class ProgressHooks(RunHooks):
    """Tells each claim whether its run has saved progress. Deletes a call's progress when it leaves the history."""

    run_columns = ("durable_progress.run_id",)

    def claim_columns(self, sql: Dialect) -> Mapping[str, str]:
        # min() follows the index. With LIMIT 1, PostgreSQL may scan the table instead.
        return {HAS_PROGRESS: "(SELECT min(step) FROM durable_progress WHERE run_id = durable_runs.id)"}

    def on_continue_as_new(self, run: Snapshot) -> None:
        SavedProgress.objects.filter(run=run.run_id).delete()

    def on_truncate(self, truncation: Truncation, now: int) -> None:
        kept = {each.call_path for each in truncation.kept}
        saved = SavedProgress.objects.filter(run=truncation.run.pk)
        for steps in batches([step for step, path in saved.values_list("step", "path") if path not in kept]):
            saved.filter(step__in=steps).delete()


class Progress(StepProgress):
    """Gives each attempt of a step its CallProgress."""

    def may_have_progress(self, current: Pass) -> bool:
        run = current.run
        # After a crash or a rewind, the previous pass may have saved something that the claim did not see.
        return run.feature_columns[HAS_PROGRESS] is not None or bool(run.crashes or run.rewind_state)

    def open(self, current: Pass, entry: Entry, idempotency_key: str) -> ProgressStore:
        return CallProgress(current, entry, digest("progress", idempotency_key))


HOOKS = (ProgressHooks(), Progress())
