"""The unit that the branch scheduler pauses and resumes."""

import contextvars
from collections.abc import Callable

from django_durable.engine import stacks
from django_durable.engine.call_paths import Branch


class Fiber:
    """A greenlet for one branch of `ctx.parallel` or `ctx.race`, or for one awaited call of an async workflow."""

    __slots__ = ("branch", "is_cancelled", "is_cleaning_up", "on_cancel", "owes_attempt", "stack")

    def __init__(self, branch: Branch, work: Callable[[], object], context: contextvars.Context) -> None:
        self.branch = branch
        self.stack = stacks.Stack(work, context)
        # The fiber has been asked to stop, and BranchCancelled has not been raised in it yet.
        self.is_cancelled = False
        # The fiber's current call is part of a cleanup, such as a `finally` block.
        self.is_cleaning_up = False
        # The current call is a step that may have been running when the last pass died. It may have had effects, so it
        # gets an attempt even if the fiber is cancelled.
        self.owes_attempt = False
        # While the fiber is blocked: the function that makes it notice a cancel.
        self.on_cancel: Callable[[], object] | None = None

    @property
    def gives_up(self) -> bool:
        """Whether the fiber's current call is to end now, without doing any more work."""
        return self.is_cancelled and not (self.is_cleaning_up or self.owes_attempt)

    def cancel(self) -> None:
        """Ask the fiber to stop, and interrupt its current call unless that call has to finish."""
        if not self.is_cancelled:
            self.is_cancelled = True
            if self.on_cancel and self.gives_up:
                self.on_cancel()
