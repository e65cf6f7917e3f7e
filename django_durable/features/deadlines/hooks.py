"""The hooks through which the kernel calls deadlines."""

from collections.abc import Mapping, Sequence

from django.db.models import F, Q

from django_durable import db, waiting
from django_durable.db import locking
from django_durable.db.dialects import Dialect
from django_durable.engine import outcomes
from django_durable.engine.hooks import PassHooks
from django_durable.engine.outcomes import Outcome
from django_durable.engine.passes import Pass
from django_durable.errors import first_line
from django_durable.features.deadlines import expiry
from django_durable.features.deadlines.job import DeadlineJob
from django_durable.runs.hooks import RunHooks
from django_durable.runs.run_model import Run

_AT = "deadline_at"
_SPAN = "deadline_span"
_DISABLED = "deadline_disabled"


class DeadlineHooks(RunHooks):
    """Loads a run's deadline with each claim, and gives a repaired run more time."""

    def claim_columns(self, sql: Dialect) -> Mapping[str, str]:
        # `expired` is false once the deadline no longer matters. SQLite 3.40 gets IS NULL wrong in RETURNING.
        columns = {name: f"CASE WHEN COALESCE(expired, true) THEN {name} END" for name in (_AT, _SPAN)}
        return {**columns, _DISABLED: "NOT expired"}

    def on_reopen(self, run_ids: Sequence[str]) -> None:
        now = db.now()
        # A run that was blocked in its undo steps goes on with those, and then fails.
        reopened = Run.unscoped.filter(pk__in=run_ids).exclude(cancelling=True, ended_at=None)
        late = reopened.filter(Q(deadline_at__lte=now) | Q(expired=True))
        # A deadline that was a fixed moment has no span, and so is removed.
        late.update(deadline_at=now + F("deadline_span"), expired=None)
        # The deadline was disabled when the run failed, and is still ahead.
        reopened.filter(expired=False).update(expired=None)


class DeadlinePassHooks(PassHooks):
    """Keeps a pass from working past the deadline, and turns the end of the undo steps into a failure."""

    def before_replay(self, current: Pass) -> None:
        run = current.run
        if current.replay_only:
            return
        current.deadline_at = run.feature_columns[_AT]
        if current.deadline_at is None and run.feature_columns[_SPAN] is not None:
            _start_clock(current)
        if current.deadline_at is not None and current.deadline_at <= run.now and not run.cancelling:
            _expire(current)
            current.stop(outcomes.HANDED_BACK)

    def before_undo(self, current: Pass) -> None:
        if current.deadline_at is not None and not current.journal.cancelling:
            with current.engine_queries():
                _disable_deadline(current)

    def on_deadline(self, current: Pass) -> None:
        with locking.engine_transaction():
            expiry.expire(current.run.run_id)

    def final_outcome(self, current: Pass, outcome: Outcome) -> Outcome:
        if outcome.status != "cancelled" or current.deadline_at is None:
            return outcome
        expired = Run.unscoped.filter(pk=current.run.run_id, expired=True)
        for deadline in expired.values_list("deadline_at", flat=True):
            error = expiry.error_for(deadline)
            text = expiry.describe(error)
            return Outcome(f"failed: {first_line(text)}", status="failed", error=text, cause=error)
        return outcome

    def may_cache(self, current: Pass) -> bool:
        # The next pass has to load the deadline, if this one brings it back.
        return not current.run.feature_columns[_DISABLED]

    def writes_with_outcome(self, current: Pass, outcome: Outcome) -> bool:
        return _should_restore_deadline(current, outcome)

    def on_outcome(self, current: Pass, outcome: Outcome) -> None:
        if _should_restore_deadline(current, outcome):
            Run.unscoped.filter(pk=current.run.run_id, expired=False).update(expired=None)


def _should_restore_deadline(current: Pass, outcome: Outcome) -> bool:
    """Return whether the run goes on although its deadline was disabled for its undo steps.

    That happens if a deploy corrects the workflow before the first undo step is recorded.
    """
    if not current.run.feature_columns[_DISABLED] or current.undoing or current.journal.cancelling:
        return False
    return current.has_written or outcome.status == "suspended" or outcome.continuation is not None


@waiting.blocking
def _start_clock(current: Pass) -> None:
    """Set the deadline of a child that its map has held back until now."""
    with current.journal.fenced() as now:
        current.deadline_at = now + current.run.feature_columns[_SPAN]
        Run.unscoped.filter(pk=current.run.run_id).update(deadline_at=current.deadline_at)


@waiting.blocking
def _disable_deadline(current: Pass) -> None:
    """Keep the deadline from stopping a run that has failed. Until an undo step has ended, nothing else shows that."""
    with current.journal.fenced():
        Run.unscoped.filter(pk=current.run.run_id, expired=None).update(expired=False)


@waiting.blocking
def _expire(current: Pass) -> None:
    with current.journal.fenced():
        expiry.expire(current.run.run_id)


HOOKS = (DeadlineHooks(), DeadlinePassHooks(), DeadlineJob())
