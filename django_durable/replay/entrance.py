"""A limited workflow's passes begin here. However a run has become due, it does no work without its turn."""

from django_durable.db.run_sql import Row
from django_durable.definition.definitions import Definition
from django_durable.definition.limit import Line
from django_durable.models.turn import WHOLE_RUN
from django_durable.replay.outcomes import Outcome
from django_durable.replay.passes import Pass
from django_durable.store import turns


def row_for(current: Pass, call: str, line: Line | None = None) -> Row:
    """What asks for a call's turn. Without its `line` it can only take one that it has."""
    asked = turns.request(line, current.run.priority) if line else {}
    return {**asked, **current.claim.lease.fence(), "call": call, "aware": current.journal.cancelling}


def enter(current: Pass, workflow: Definition, input: str) -> None:
    """Returns once the run has its turn. It raises ConfigError if the limit's key function does."""
    run, found = current.run, current.turns.found
    # With no history there is nothing to undo.
    if current.replay_only or (run.cancelling and not run.last):
        return
    if WHOLE_RUN in found and current.turns.take(turns.start, row_for(current, WHOLE_RUN)):
        return
    if (line := workflow.line_for(input)) is None:
        # The limit has been taken out of the code.
        with current.guarded(), current.journal.fenced():
            turns.drop([run.run_id], [WHOLE_RUN])
        return
    with current.guarded(), current.journal.fenced():
        may_go = turns.stand_in_line(row := row_for(current, WHOLE_RUN, line))
    if not may_go:
        current.stop(Outcome(f"waits for {line}", status="pending"))
    if not current.turns.take(turns.start, row):
        current.stop(Outcome(f"is about to have its turn at {line}", status="pending", due_in=turns.MARGIN))
