"""The points in a pass at which a feature can act."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from django_durable.definition.definitions import Definition
from django_durable.definition.limit import LimitQueue
from django_durable.definition.parameters import Arguments
from django_durable.engine.history import Entry
from django_durable.engine.outcomes import Outcome
from django_durable.engine.passes import Pass


class PassHooks:
    """Override the events that concern the feature. They are called for every pass, so make no query needlessly."""

    def before_replay(self, current: Pass) -> None:
        """The history is about to be loaded. The feature may end the pass here, with `current.stop()`."""

    def on_wait_cancelled(self, entry: Entry) -> None:
        """A branch has been cancelled in this wait. The caller holds the run's row."""

    def before_undo(self, current: Pass) -> None:
        """The undo steps are about to run."""

    def on_deadline(self, current: Pass) -> None:
        """The deadline has come during a cancellable step, in a runner that does no periodic job meanwhile."""

    def final_outcome(self, current: Pass, outcome: Outcome) -> Outcome:
        """Return the outcome to store in place of this one, in a transaction that holds the run's row.

        This is not called for an outcome that shares a commit. A cancelled run's outcome never shares one.
        """
        return outcome

    def may_cache(self, current: Pass) -> bool:
        """Return whether the pass may stay in memory while its run is suspended."""
        return True

    def writes_with_outcome(self, current: Pass, outcome: Outcome) -> bool:
        """Return whether `on_outcome` has work to do. If no feature has, the outcome can share a commit."""
        return False

    def on_outcome(self, current: Pass, outcome: Outcome) -> None:
        """The outcome is about to be stored, in a transaction that holds the run's row."""

    def after_pass(self, current: Pass) -> None:
        """The outcome has been stored, or the lease was lost."""


class WorkflowCaller:
    """Calls a workflow's function. The kernel cannot, since `ctx` has the features' methods."""

    def call(self, current: Pass, workflow: Definition, arguments: Arguments) -> Any:
        """Make the workflow's `ctx`, call its function, and return its result."""
        raise NotImplementedError


class StepGate(AbstractContextManager["StepGate"], Protocol):
    """The gate before each attempt of one limited step. It is entered once, around all the attempts."""

    def resume(self) -> None:
        """Go on waiting, if an earlier pass left the step waiting for its limit."""

    def attempt_check(self) -> Callable[[], bool]:
        """Return the function that says, in the attempt's own thread, whether the attempt may begin."""

    def wait(self) -> bool:
        """Wait until the limit admits the step. Return False if it had been admitted already."""

    def leave(self, pause_until: int | None) -> None:
        """An attempt has ended. With `pause_until`, the limit admits nothing more until then."""


class LimitGates:
    """The two gates of a `Limit`: one before a pass, and one before an attempt."""

    def applies_to_pass(self, current: Pass, workflow: Definition) -> bool:
        """Return whether the pass has to call `enter_pass`."""
        raise NotImplementedError

    def enter_pass(self, current: Pass, workflow: Definition, input: str) -> None:
        """Return once the run is admitted, or else end the pass. Raise ConfigError if it could never be admitted."""
        raise NotImplementedError

    def for_step(self, current: Pass, entry: Entry, queue: LimitQueue) -> StepGate:
        """Return the gate for a step's attempts. Raise ConfigError if the step could never be admitted."""
        raise NotImplementedError

    def is_queued(self, current: Pass, call: str) -> bool:
        """Return whether the call has a ticket that has not been taken."""
        raise NotImplementedError

    def admitted_calls(self, run_id: str) -> Sequence[str]:
        """Return those of the run's waiting steps that have been admitted."""
        raise NotImplementedError


class StreamWriter(Protocol):
    """Stores what one attempt emits."""

    def take_over(self) -> None:
        """Withdraw what an earlier attempt of the step emitted."""

    def replace(self, stream_id: str) -> None:
        """Emit under this id instead of the step's own, and withdraw what was emitted under it."""

    def emit(self, chunk: Any) -> None:
        """Add a chunk, from any thread."""

    def close(self) -> None:
        """Return once every chunk is stored."""


class StepStreams:
    """What stands behind `current_step().emit()`."""

    def may_have_stream(self, current: Pass) -> bool:
        """Return whether an earlier attempt may have emitted something."""
        raise NotImplementedError

    def open(self, current: Pass, entry: Entry, idempotency_key: str, *, in_transaction: bool) -> StreamWriter:
        """Return the writer for one attempt."""
        raise NotImplementedError


class ProgressStore(Protocol):
    """Keeps the progress of one call of a step, for one attempt."""

    def load(self) -> None:
        """Fetch what an earlier attempt saved."""

    def read(self) -> Any:
        """Return the latest value, or None."""

    def save(self, value: Any) -> None:
        """Store a value. Raise LeaseLost if the pass no longer has the run."""


class StepProgress:
    """What stands behind `current_step().save_progress()`."""

    def may_have_progress(self, current: Pass) -> bool:
        """Return whether an earlier attempt may have saved something."""
        raise NotImplementedError

    def open(self, current: Pass, entry: Entry, idempotency_key: str) -> ProgressStore:
        """Return the store for one attempt. This makes no query."""
        raise NotImplementedError
