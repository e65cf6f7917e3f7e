"""The state of one pass: where it is in the history, and whether it has begun to unwind."""

import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NoReturn, TypeVar

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import db, instants, limits
from django_durable.db import clock, faults, sessions
from django_durable.db.faults import Blame
from django_durable.errors import ConfigError, first_line, message_of
from django_durable.models.checkpoint import SETTLED
from django_durable.names import digest
from django_durable.payloads import dumps
from django_durable.replay import outcomes, stacks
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
# How often in a row an error that may be either's is put down to the database, before it is put down to the code.
_DOUBTS = 3


class Pass:
    def __init__(
        self, claim: Claim, runner: Runner, wrappers: Sequence[BaseDatabaseWrapper], *, replay_only: bool = False
    ) -> None:
        self.claim = claim
        self.run = claim.run
        self.runner = runner
        alias = db.alias()
        self._connection = next(each for each in wrappers if each.alias == alias)
        self.journal = Journal(claim, runner, self._connection)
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
        self.connections = wrappers
        self._depths = [(each, len(each.atomic_blocks)) for each in self.connections]
        self._thread = threading.get_ident()
        self._swallowed = 0
        self._calls: dict[tuple[str, str], int] = {}
        self._bytes_read: int | None = None
        self._bytes_written = 0
        self._session = sessions.of(self._connection)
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
                self._strand()
            raise WorkflowSuspended
        for each, depth in self._depths:
            if len(each.atomic_blocks) > depth:
                raise ConfigError(
                    "A durable call was made inside atomic(), where its checkpoint could be rolled back. "
                    "Move the transaction into a step, with @step(atomic=True)."
                )
        return self

    def _strand(self) -> NoReturn:
        """Leave `while True: try: ctx.sleep(...) except: pass`, which nothing that is raised can, never to return."""
        self.outcome = outcomes.blocked(
            self.run,
            "The workflow catches WorkflowSuspended in a loop, so it can never wait.\n"
            "Write `except Exception:` where it has a bare `except:` or `except BaseException:`.",
        )
        self.history = []
        stacks.strand()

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
        if not self.undoing:
            self._check_limits()
        return entry

    def _check_limits(self) -> None:
        if self.position > limits.HISTORY_LENGTH:
            self.block(
                f"The history has reached its limit of {limits.HISTORY_LENGTH:,} checkpoints. "
                "Call ctx.continue_as_new(...) in the workflow's loop to start a new one."
            )
        if self.size > limits.HISTORY_BYTES and self.run.format > 1:
            self.block(
                f"The history has reached its limit of {limits.HISTORY_BYTES // 2**20} MiB. Have steps save large "
                "values and return a reference, or call ctx.continue_as_new(...) to start a new history."
            )

    @property
    def size(self) -> int:
        """About how many bytes the history has by now."""
        if self._bytes_read is None:
            self._bytes_read = sum([len(each.result or "") + len(each.error or "") for each in self.history])
        return self._bytes_read + self._bytes_written

    def count(self, entry: Entry) -> int:
        """Which call this is, from 1, among those of its kind and name."""
        number = self._calls[entry.kind, entry.name] = self._calls.get((entry.kind, entry.name), 0) + 1
        return number

    def idempotency_key(self, entry: Entry, number: int) -> str:
        """It follows the call, not its position, which a patch or an undo step can give to another."""
        if self.run.format == 1:
            return self.run.derive(entry.position)
        return digest(self.run.generation, entry.kind, entry.name, str(number))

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

    def guarded(self) -> "_Guard":
        """Around the engine's own queries: the workflow must never see, and so never catch, their faults."""
        return _Guard(self, self._session)

    @property
    def _setbacks(self) -> int:
        return 0 if self.recorded else self.run.setbacks

    def put_back(self, reason: str) -> Outcome:
        return outcomes.put_back(self._setbacks, reason)

    def dropped(self, fault: BaseException) -> Outcome:
        faults.recover(fault)
        return self.put_back(f"a database fault: {first_line(message_of(fault))}")

    def is_databases_fault(self, error: BaseException) -> bool:
        """For an error out of users' code. Since a drop is counted in the database, a sick one keeps the doubt."""
        blame = faults.blame_for(error)
        return blame is Blame.DATABASE or (blame is Blame.DOUBTFUL and self._setbacks < _DOUBTS)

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
        self.note_recorded(entry)

    def note_recorded(self, entry: Entry) -> None:
        self.recorded = entry.position
        self._bytes_written += len(entry.result or "") + len(entry.error or "")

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
        if elapsed > _FRESH_CLAIM or clock.local_reading(self._connection) is not None:
            return self.now()
        return self.run.now + math.ceil(elapsed * instants.SECOND)

    def has_come(self, moment: int) -> bool:
        return moment <= self.run.now or moment <= self.now()

    def before_step(self) -> None:
        if self.runner.stopping:
            self.stop(outcomes.HANDED_BACK)
        if not self.journal.is_vouched_for():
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


class _Guard:
    """A class, since it is entered twice for each step, and a generator costs several times as much."""

    __slots__ = ("_pass", "_session", "_was_for_engine")

    def __init__(self, current: Pass, session: sessions.Session | None) -> None:
        self._pass = current
        self._session = session

    def __enter__(self) -> None:
        if self._session:
            self._was_for_engine, self._session.for_engine = self._session.for_engine, True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._session:
            self._session.for_engine = self._was_for_engine
        if isinstance(error, LeaseLost):
            self._pass.stop(outcomes.LEASE_LOST)
        if isinstance(error, Error):
            self._pass.stop(self._pass.dropped(error))
