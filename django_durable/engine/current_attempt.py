"""An attempt of a step, as a pass sees it."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol

from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable.engine.checks.changes import ChangeWatch


class StepAttempt(Protocol):
    @property
    def current(self) -> object:
        """Its pass."""

    @property
    def is_timed(self) -> bool:
        """If it overruns, the connections that it was given are lost."""

    @property
    def watch(self) -> ChangeWatch | None:
        """None if the step is given nothing that it could change."""

    def run(self, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        """In any thread, whose connections those are. It keeps its outcome, and raises nothing."""

    def cancel(self) -> None: ...


# Set for as long as a step's own code runs.
running_attempt: ContextVar[StepAttempt] = ContextVar("django_durable.step")
