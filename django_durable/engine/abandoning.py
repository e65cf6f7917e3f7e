"""Ends a pass from another thread, because the pass's own cannot go on."""

import copy
from contextlib import suppress

from django_durable import hooks
from django_durable.engine import execution
from django_durable.engine.history import Entry
from django_durable.engine.hooks import PassHooks
from django_durable.engine.journal import LeaseLost
from django_durable.engine.outcomes import Outcome, WorkflowSuspended
from django_durable.engine.passes import Pass
from django_durable.engine.sequential_mode import SequentialMode


def end(abandoned: Pass, outcome: Outcome) -> None:
    """Record the pass's attempts, which must all have ended, and store this outcome."""
    # Work on a copy, since the pass may wake at any moment and unwind.
    current = copy.copy(abandoned)
    current.mode = _WritesAtOnce(current)
    if current.run is not current.claim.run:
        current.begin_claim()
    for record in list(abandoned.open_attempts.values()):
        with suppress(WorkflowSuspended):
            record(current)
    try:
        execution.after_storing(current, execution.store_outcome(current, outcome))
    except LeaseLost:
        for each in hooks.of(PassHooks):
            each.after_pass(current)


class _WritesAtOnce(SequentialMode):
    """Writes a checkpoint without a scheduler. Among branches, the next pass decides the order of such outcomes."""

    current: Pass

    def write(self, entry: Entry, took: int) -> None:
        self.current.history.assign_position(entry)
        self.current.write([(entry, took)])
