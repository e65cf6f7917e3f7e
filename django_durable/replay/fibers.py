"""A line of execution within a pass: a branch of a sync workflow, or one awaited call of an async one."""

import contextvars
from collections.abc import Callable

from django_durable.replay import stacks
from django_durable.replay.naming import Branch


class Fiber:
    __slots__ = ("branch", "is_cancelled", "on_cancel", "stack")

    def __init__(self, branch: Branch, work: Callable[[], object], context: contextvars.Context) -> None:
        self.branch = branch
        self.stack = stacks.Stack(work, context)
        # It has been asked to stop, and BranchCancelled has not been raised in it yet.
        self.is_cancelled = False
        # While it is blocked: how to make it notice.
        self.on_cancel: Callable[[], object] | None = None

    def cancel(self) -> None:
        if not self.is_cancelled:
            self.is_cancelled = True
            if self.on_cancel:
                self.on_cancel()
