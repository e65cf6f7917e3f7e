"""What a pass needs from whoever runs it: a worker, `tick()`, a django-q2 cluster or the test kit."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import conf
from django_durable.db import sessions
from django_durable.engine.outcomes import Outcome
from django_durable.runs.leases import Claim, Lease, Snapshot
from django_durable.runs.run_sql import FencedWrite, Row


class StepCall(NamedTuple):
    name: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Runner:
    """This one does everything in the calling thread, on that thread's connections."""

    stopping = False
    # On a django-q2 cluster: the ticket of the step that it was sent.
    dispatch_id: str | None = None
    # Every step runs in the pass's own thread, whatever its `timeout=` and `cluster=`.
    keeps_steps_here = False
    # The steps of different branches run at the same time, in threads. Otherwise they take turns in the pass's own.
    overlaps_steps = False
    # It has `linger`.
    keeps_passes = False
    # What the runner's host raises in users' code to end the process. It is no failure of that code.
    interruptions: tuple[type[BaseException], ...] = ()

    def around_pass(self, claim: Claim) -> AbstractContextManager[object]:
        return nullcontext()

    def after_pass(self, claim: Claim, outcome: Outcome) -> None:
        """The outcome has been stored."""

    def around_workflow(self, wrappers: Sequence[BaseDatabaseWrapper]) -> AbstractContextManager[object]:
        """Around all of users' code in a pass. It leaves the connections as it found them."""
        return sessions.watched(wrappers, restores=True)

    def around_attempt(self, claim: Claim, call: StepCall) -> AbstractContextManager[object]:
        return nullcontext()

    def stand_in(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """What to call for the step `fn`."""
        return fn

    def in_thread(self, work: Callable[[], object], then: Callable[[], object]) -> None:
        """Call both, one after the other, in another thread. Neither may raise."""
        threading.Thread(target=lambda: (work(), then()), daemon=True).start()

    def has_room(self, claim: Claim) -> bool:
        """For a step or a query. It may wait a moment. The room is the pass's until `between_steps`."""
        return True

    def between_steps(self, claim: Claim, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        """The pass has no step under way, and is about to wait for a commit."""

    def slots_for(self, claim: Claim, wanted: int, in_use: int, wake: Callable[[], object]) -> int:
        """How many of its steps the pass may run at once, from 1. It is woken when there may be room for more."""
        return 1

    def with_connections(self, work: Callable[[Sequence[BaseDatabaseWrapper]], object]) -> None:
        """Call `work` with this thread's connections, and let go of them afterwards. For `overlaps_steps`."""
        raise NotImplementedError

    def connections_to_lend(self, wrappers: Sequence[BaseDatabaseWrapper]) -> Sequence[BaseDatabaseWrapper]:
        """For an attempt in a thread of its own. They are lost if it overruns, so the caller's will not do."""
        return [connections.create_connection(each.alias) for each in wrappers]

    def after_losing_connections(self) -> None:
        """Those that were lent have been revoked."""

    def cache_pass(self, claim: Claim, size: int, fits: Callable[[Snapshot], bool]) -> bool:
        """Wait, holding nothing but `size` bytes. True once `claim` has become a new one, of a run that `fits`."""
        raise NotImplementedError

    def submit(self, lease: Lease, write: FencedWrite, rows: list[Row]) -> bool:
        """Make a write outside any transaction. True once it is committed."""
        return bool(write(rows))

    def vouches_for(self, lease: Lease) -> bool:
        """Whether the lease is known to be held, so that the pass need not ask."""
        return False

    def keeps_trying(self, seconds: float) -> bool:
        """Whether to go on trying a write that has been failing for this long."""
        return seconds < conf.get().lease.total_seconds()

    def was_told_to_stop(self) -> bool:
        """As `stopping`, but sure to know of a signal that has just been sent."""
        return self.stopping
