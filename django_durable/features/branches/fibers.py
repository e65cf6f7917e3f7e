"""A line of execution within a pass: a branch of a sync workflow, or one awaited call of an async one."""

import contextvars
from collections.abc import Callable

from django_durable.engine import stacks
from django_durable.engine.call_paths import Branch


class Fiber:
    __slots__ = ("branch", "is_cancelled", "is_cleaning_up", "on_cancel", "owes_attempt", "stack")

    def __init__(self, branch: Branch, work: Callable[[], object], context: contextvars.Context) -> None:
        self.branch = branch
        self.stack = stacks.Stack(work, context)
        # It has been asked to stop, and BranchCancelled has not been raised in it yet.
        self.is_cancelled = False
        # Its call is part of a cleanup, such as a `finally` block.
        self.is_cleaning_up = False
        # Its call is a step that may have been under way when the last pass died, and so may have acted.
        self.owes_attempt = False
        # While it is blocked: how to make it notice.
        self.on_cancel: Callable[[], object] | None = None

    @property
    def gives_up(self) -> bool:
        """Whether its call is to end now, without doing any more of its work."""
        return self.is_cancelled and not (self.is_cleaning_up or self.owes_attempt)

    def cancel(self) -> None:
        if not self.is_cancelled:
            self.is_cancelled = True
            if self.on_cancel and self.gives_up:
                self.on_cancel()
