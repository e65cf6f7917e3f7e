"""What a pass needs from whoever runs it: a worker, `tick()`, a django-q2 cluster or the test kit."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from django_durable.db.run_sql import FencedWrite, Row
from django_durable.store.claims import Claim, Lease


class Runner:
    """This one does everything in the calling thread, and nothing around it."""

    stopping = False
    # On a django-q2 cluster: the ticket of the step that it was sent.
    ticket: str | None = None
    # Every step runs in the pass's own thread, whatever its `timeout=` and `cluster=`.
    keeps_steps_here = False

    def around_pass(self, claim: Claim) -> AbstractContextManager[object]:
        return nullcontext()

    def around_attempt(self) -> AbstractContextManager[object]:
        return nullcontext()

    def stand_in(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """What to call for the step `fn`."""
        return fn

    def submit(self, lease: Lease, write: FencedWrite, row: Row) -> bool:
        """Make a write outside any transaction. True once it is committed."""
        return bool(write([row]))

    def vouches_for(self, lease: Lease) -> bool:
        """Whether the lease is known to be held, so that the pass need not ask."""
        return False

    def keeps_trying(self, failures: int) -> bool:
        return failures < 3
