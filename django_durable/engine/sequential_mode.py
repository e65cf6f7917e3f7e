"""How a pass works and waits outside branches."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn, Protocol

from django_durable.engine import outcomes
from django_durable.engine.current_attempt import StepAttempt
from django_durable.engine.history import NEW, Entry, History
from django_durable.engine.journal import Journal
from django_durable.engine.outcomes import Outcome
from django_durable.engine.pass_clock import Clock
from django_durable.engine.runner import Runner
from django_durable.runs.checkpoint_model import SETTLED
from django_durable.runs.leases import Snapshot


class _Pass(Protocol):
    """What the mode uses of its pass. `passes.py` implements it."""

    run: Snapshot
    runner: Runner
    history: History
    journal: Journal
    clock: Clock
    replay_only: bool
    undoing: bool

    def stop(self, outcome: Outcome) -> NoReturn: ...
    def mismatch(self, entry: Entry, found: str) -> Outcome: ...
    def check_limits(self) -> None: ...
    def engine_queries(self) -> AbstractContextManager[None]: ...
    def write(self, writes: Sequence[tuple[Entry, int]]) -> None: ...
    def before_step(self) -> None: ...
    def run_attempt(self, attempt: StepAttempt) -> None: ...


class SequentialMode:
    """Decides when a call may do its work and how it waits, for a workflow that does one thing at a time.

    `features/branches/scheduler.py` has the subclass for branches. Primitives use only this interface, so each is
    written once for both.
    """

    in_branches = False
    # How many extra calls `finally` blocks may make while the pass unwinds, beyond the allowance for one branch.
    unwinding_calls = 0

    def __init__(self, current: _Pass) -> None:
        self.current = current

    @property
    def may_be_replaying(self) -> bool:
        """Whether an earlier pass may have been past this point."""
        return not self.current.history.is_spent

    @property
    def is_known_replay(self) -> bool:
        """Whether an earlier pass is known to have been past this point."""
        return self.may_be_replaying

    @property
    def has_later_checkpoints(self) -> bool:
        """Whether later checkpoints exist, which may depend on what the workflow did with the latest outcome."""
        return not self.current.history.is_spent

    def begin_call(self, kind: str = "") -> None:
        """Raise BranchCancelled if the caller's branch has been cancelled."""

    def enter(self, entry: Entry) -> None:
        """Return when the call may deliver its recorded outcome or do its work. Stop the pass if it may do neither."""
        if entry.status in SETTLED:
            return
        current = self.current
        if entry.status == NEW:
            entry.position = current.history.length + 1
            unused = current.history.unused
            if unused and not (unused.kind == "undo" and current.journal.cancelling):
                current.stop(current.mismatch(unused, f'asks for {entry.kind} "{entry.name}"'))
        self.stop_if_cancelling()
        if current.replay_only:
            current.stop(outcomes.REPLAYED)
        if not current.undoing:
            current.check_limits()

    def stop_if_cancelling(self) -> None:
        """Stop the pass if the run is being cancelled, unless the undo steps are running."""
        if self.current.journal.cancelling and not self.current.undoing:
            self.current.stop(outcomes.CANCELLED)

    def write(self, entry: Entry, took: int) -> None:
        """Write the checkpoint. It is committed on return, unless it is part of a transaction."""
        current = self.current
        if not current.journal.is_locked:
            current.runner.between_steps()
        current.write([(entry, took)])

    def deliver(self, entry: Entry) -> None:
        """Return when the workflow may see the outcome that has just been recorded."""

    def is_due(self, entry: Entry) -> bool:
        """Return whether a checkpoint that waits for a time may go on without a `pause`."""
        with self.current.engine_queries():
            return self.current.clock.has_come(entry.wake_at or 0)

    def pause(self, entry: Entry, note: str, after_commit: Callable[[], None] | None = None) -> None:
        """Wait for the checkpoint's wake time or signal. This mode suspends the run, and so never returns."""
        self.current.stop(outcomes.dispatched(self.current.run, outcomes.suspended(note, entry.wake_at), after_commit))

    def perform(self, entry: Entry, work: StepAttempt) -> None:
        """Run one attempt of a step."""
        self.current.before_step()
        self.current.run_attempt(work)

    def listening(self, tokens: Sequence[str]) -> AbstractContextManager[object]:
        """Return a context manager that marks the tokens as waited on, for the whole of a wait."""
        return nullcontext()

    def listens_on(self, token: str) -> bool:
        """Return whether a branch is waiting on the token."""
        return False

    def must_poll(self, entry: Entry, tokens: int) -> bool:
        """Return whether a wait on this many tokens has to query the database before its `pause`."""
        return True

    def give_up(self, entry: Entry) -> NoReturn:
        """End a call because its branch, or else its run, has been cancelled."""
        with self.current.engine_queries():
            self.current.journal.confirm()
        self.stop_if_cancelling()
        self.current.stop(outcomes.HANDED_BACK)
