"""The state of one pass: where it is in the history, and whether it has begun to unwind."""

import json
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import FrameType
from typing import Any, NoReturn, TypeVar

from django.db import Error, connections

from django_durable import db, instants, limits
from django_durable.db import clock
from django_durable.errors import ConfigError
from django_durable.models.checkpoint import SETTLED
from django_durable.payloads import dumps
from django_durable.replay import outcomes
from django_durable.replay.history import Entry
from django_durable.replay.journal import Journal, LeaseLost
from django_durable.replay.outcomes import Outcome, WorkflowSuspended
from django_durable.replay.runner import Runner
from django_durable.store import runs
from django_durable.store.claims import Claim

E = TypeVar("E", bound=BaseException)

# A workflow that has swallowed this many suspensions is doing so in a loop.
_SWALLOWED = 100
_FRESH_CLAIM = 0.1


class Pass:
    def __init__(self, claim: Claim, runner: Runner, *, replay_only: bool = False) -> None:
        self.claim = claim
        self.run = claim.run
        self.runner = runner
        self.journal = Journal(claim, runner)
        self.replay_only = replay_only
        self.history: list[Entry] = []
        # How many checkpoints have been used, and so the position of the latest.
        self.position = 0
        # The last position that this pass wrote.
        self.recorded = 0
        self.outcome: Outcome | None = None
        self.opened_approval = False
        self.in_step = False
        self.undoing = False
        self.undo_steps: list[Callable[[], object]] = []
        self.connections = list(connections.all())
        self._depths = [(each, len(each.atomic_blocks)) for each in self.connections]
        self._thread = threading.get_ident()
        self._swallowed = 0
        self._raised: tuple[BaseException, int] | None = None

    @property
    def is_replaying(self) -> bool:
        return self.replay_only or self.outcome is not None or self.position < len(self.history)

    @property
    def unused(self) -> Entry | None:
        return self.history[self.position] if self.position < len(self.history) else None

    def admit(self) -> "Pass":
        """Every durable call starts here."""
        if self.in_step:
            raise ConfigError("A durable call was made inside a step. Move it to the workflow's own function.")
        if threading.get_ident() != self._thread:
            raise ConfigError("A durable call was made from another thread. Make it in the workflow's own.")
        if self.outcome:
            self._swallowed += 1
            if self._swallowed > _SWALLOWED:
                _escape_handlers(sys._getframe(1))
            raise WorkflowSuspended
        for each, depth in self._depths:
            if len(each.atomic_blocks) > depth:
                raise ConfigError(
                    "A durable call was made inside atomic(), where its checkpoint could be rolled back. "
                    "Move the transaction into a step, with @step(atomic=True)."
                )
        return self

    def advance(self, kind: str, name: str) -> Entry:
        """Take the next position. Whatever can refuse the call must do so first, or replay would differ."""
        self.position += 1
        if self.position > len(self.history):
            entry = Entry(self.run.run_id, self.position, kind, name)
        else:
            entry = self.history[self.position - 1]
            if entry.kind == kind and entry.name == name:
                if entry.status in SETTLED:
                    return entry
            elif not (entry.kind == "undo" and self.journal.cancelling and not self.undoing):
                self.stop(self.mismatch(entry, f'asks for {kind} "{name}"'))
        self._stop_if_cancelling()
        if self.replay_only:
            self.stop(outcomes.REPLAYED)
        if self.position > limits.HISTORY_LENGTH and not self.undoing:
            self.block(
                f"The history has reached its limit of {limits.HISTORY_LENGTH:,} checkpoints. "
                "Call ctx.continue_as_new(...) in the workflow's loop to start a new one."
            )
        return entry

    def mismatch(self, entry: Entry, found: str) -> Outcome:
        return outcomes.blocked(
            self.run,
            f'Replay does not match the history at position {entry.position}: it recorded {entry.kind} "{entry.name}", '
            f"but the code {found}\nRestore the code, or guard the change with ctx.patched() or a new version.",
        )

    def stop(self, outcome: Outcome) -> NoReturn:
        self.outcome = outcome
        raise WorkflowSuspended

    def block(self, error: str) -> NoReturn:
        self.stop(outcomes.blocked(self.run, error))

    def _stop_if_cancelling(self) -> None:
        if self.journal.cancelling and not self.undoing:
            self.stop(outcomes.CANCELLED)

    def blame(self, error: E) -> E:
        """Remember that `error` comes from the latest checkpoint, for retry() to reopen."""
        self._raised = (error, self.position)
        return error

    def position_behind(self, error: BaseException) -> int | None:
        if self._raised and self._raised[0] in (error, error.__cause__) and self._raised[1] == self.position:
            return self.position
        return None

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Around the engine's own queries: the workflow must never see, and so never catch, their faults."""
        try:
            yield
        except LeaseLost:
            self.stop(outcomes.LEASE_LOST)
        except Error as error:
            self.stop(outcomes.dropped(self.run, error))

    @contextmanager
    def transaction(self) -> Iterator[int]:
        """For a checkpoint that commits together with other rows. It yields the time."""
        with self.guarded(), self.journal.fenced() as now:
            self._stop_if_cancelling()
            yield now

    def record(self, entry: Entry, status: str, took: int = 0) -> None:
        entry.status = status
        with self.guarded():
            self.journal.record(entry, took)
        self.recorded = entry.position

    def complete(self, entry: Entry, result: str | None = None) -> None:
        entry.result = result
        self.record(entry, "completed")

    def once(self, kind: str, name: str, work: Callable[[Entry, int], Any]) -> Any:
        """Do `work(entry, now)` in the transaction of its checkpoint, and return its result on every pass."""
        entry = self.advance(kind, name)
        if entry.status != "completed":
            with self.transaction() as now:
                self.complete(entry, dumps(work(entry, now)))
        return json.loads(entry.result or "null")

    def now(self) -> int:
        with self.guarded():
            return db.now()

    def now_or_later(self) -> int:
        """For starting a timer, which must only never be early. Just after the claim, it needs no query."""
        elapsed = time.monotonic() - self.claim.lease.asked_at
        if elapsed > _FRESH_CLAIM or clock.local_reading(db.connection()) is not None:
            return self.now()
        return self.run.now + math.ceil(elapsed * instants.SECOND)

    def has_come(self, moment: int) -> bool:
        return moment <= self.run.now or moment <= self.now()

    def before_step(self) -> None:
        if self.runner.stopping:
            self.stop(outcomes.HANDED_BACK)
        with self.guarded():
            self.journal.confirm()
        self._stop_if_cancelling()

    @cached_property
    def _patches(self) -> dict[str, bool]:
        return dict(json.loads(self.run.patches or "{}"))

    def patched(self, patch_id: str) -> bool:
        if patch_id not in self._patches:
            self._patches[patch_id] = self.position >= len(self.history)
            if not self.replay_only:
                with self.guarded(), self.journal.fenced():
                    runs.keep_patches(self.run.run_id, self._patches)
        return self._patches[patch_id]


def _escape_handlers(frame: FrameType | None) -> None:
    """Leave `while True: try: ctx.sleep(...) except: pass`, by raising again on the handler's first line."""

    def raise_again(frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            raise WorkflowSuspended
        return raise_again

    while frame and frame.f_globals.get("__name__") != "django_durable.replay.execution":
        frame.f_trace = raise_again
        frame = frame.f_back
    sys.settrace(lambda *arguments: None)
