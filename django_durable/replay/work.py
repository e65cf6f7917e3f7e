"""An attempt of a step, as a pass sees it."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol

from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable.replay.changes import ChangeWatch


class Work(Protocol):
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
step_at_work: ContextVar[Work] = ContextVar("django_durable.step")
