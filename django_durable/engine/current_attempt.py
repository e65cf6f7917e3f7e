"""The interface of a step's attempt, and the context variable that holds the running attempt."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol

from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable.engine.checks.changes import ChangeWatch


class StepAttempt(Protocol):
    """What a pass needs to know of an attempt. `steps/attempts.py` implements it."""

    @property
    def current(self) -> object:
        """The pass that the attempt belongs to."""

    @property
    def is_timed(self) -> bool:
        """Whether the step has a timeout. An attempt that times out loses the connections that it was given."""

    @property
    def is_async(self) -> bool:
        """Whether the step is an `async def` that is not atomic, and so mostly needs no connection."""

    @property
    def is_recorded(self) -> bool:
        """Whether the attempt has committed its own checkpoint, as an atomic step does."""

    @property
    def watch(self) -> ChangeWatch | None:
        """The watch on the step's inputs, or None if they need no watching."""

    def is_still_allowed(self) -> bool:
        """Return whether the pass still has its lease, and no cancel, pause or deadline has come."""

    def run(self, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        """Run the attempt in this thread, whose connections are `wrappers`. Keep the outcome, and never raise."""

    def cancel(self) -> None:
        """Ask a cancellable attempt to stop. Any thread may call this."""


# Set for as long as a step's own code runs.
running_attempt: ContextVar[StepAttempt] = ContextVar("django_durable.step")
