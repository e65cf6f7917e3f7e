"""The state of one pass: where it is in the history, and whether it has begun to unwind."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.functional import cached_property

from django_durable import bounds, conf, db, hooks, waiting
from django_durable.db import faults, sessions
from django_durable.db.encryption import UnreadableValueError
from django_durable.db.faults import Blame
from django_durable.definition import registry
from django_durable.definition.definitions import Definition
from django_durable.engine import error_sources, mismatches, outcomes, stacks
from django_durable.engine.call_paths import Branch
from django_durable.engine.checks.stamps import Mismatch, Stamps, Values
from django_durable.engine.current_attempt import StepAttempt, running_attempt
from django_durable.engine.history import NEW, Entry, History, size_limit
from django_durable.engine.journal import Journal, LeaseLost
from django_durable.engine.middleware_stack import MiddlewareStack
from django_durable.engine.outcomes import Outcome, WorkflowSuspended
from django_durable.engine.pass_clock import Clock
from django_durable.engine.runner import Runner
from django_durable.engine.sequential_mode import SequentialMode
from django_durable.errors import ConfigError, first_line, message_of
from django_durable.payloads import Codec, dumps, stored
from django_durable.runs import store as run_store
from django_durable.runs.hooks import RunHooks
from django_durable.runs.leases import Claim
from django_durable.runs.redelivery import RedeliveredSignals
from django_durable.runs.rewind_state import RewindState

E = TypeVar("E", bound=BaseException)

# A workflow that has swallowed this many suspensions is doing so in a loop.
_MAX_SWALLOWED = 100
# For this many failed passes in a row, an ambiguous error is blamed on the database. Then it is blamed on the code.
_MAX_DOUBTFUL_PASSES = 3
# A long replay lets other passes run after this many calls.
_CALLS_BEFORE_YIELDING = 1000
_NOT_LOADED = History([])


class Pass:
    """One execution of a workflow's function, from the top. Durable calls take and write checkpoints through it."""

    def __init__(
        self, claim: Claim, runner: Runner, wrappers: Sequence[BaseDatabaseWrapper], *, replay_only: bool = False
    ) -> None:
        alias = db.alias()
        connection = next(each for each in wrappers if each.alias == alias)
        self._connection = connection
        self.claim = claim
        self.runner = runner
        self.connections = wrappers
        self.replay_only = replay_only
        self.begin_claim()
        self.middleware = MiddlewareStack(claim.run) if conf.get().middleware else None
        self.history = _NOT_LOADED
        # None until the workflow's function is called, and for a run of format 1 or 2.
        self.stamps: Stamps | None = None
        # If a caller sets this to a list, it collects what a run of format 1 or 2 does that would block a later format.
        self.broken_rules: list[str] | None = None
        # If a caller sets this, workflow code is guarded in a run of any format, and within `ctx.unguarded()`.
        self.forbids_io = False
        self.mode = SequentialMode(self)
        # The branch whose code is running.
        self.branch = Branch()
        # Set once the pass has been stopped and is unwinding.
        self.outcome: Outcome | None = None
        self.interruption: BaseException | None = None
        self.most_branches = 0
        # The `seen` of the latest outcome that was delivered to a branch.
        self.last_delivered = 0
        self.rewind_state = RewindState.read(claim.run.rewind_state)
        # Whether approvals or waits may be open, which the end of the run has to close.
        self.leaves_open = False
        self.undoing = False
        # The run's deadline, if it has one. The deadlines feature sets this before the replay.
        self.deadline_at: int | None = None
        # If a caller sets this, it is called with the checkpoint of each call that the workflow makes.
        self.on_call: Callable[[Entry], None] | None = None
        # If a caller sets this to a dict, it collects the codec of the latest wait on each token.
        self.schemas: dict[str, Any] | None = None
        # For each attempt whose outcome has not been recorded yet, the function that records it in a pass.
        self.open_attempts: dict[StepAttempt, Callable[[Pass], None]] = {}
        # The call paths of the steps that an interrupted pass may have been running, until each has had an attempt.
        self.interrupted_steps: set[str] = set()
        self.undo_steps: list[Callable[[], object]] = []
        # What features keep for the length of the pass, each under a key of its own.
        self.feature_state: dict[str, Any] = {}
        self._atomic_depths = [(each, len(each.atomic_blocks)) for each in wrappers]
        self._thread = threading.get_ident()
        self._session = sessions.of(connection)
        self.calls = 0
        self._swallowed = 0
        # The errors that checkpoints have raised since the latest call.
        self._raised: list[tuple[BaseException, int]] = []

    def begin_claim(self) -> None:
        """Reset the state that lasts for one claim. A cached pass goes through several claims."""
        self.run = self.claim.run
        self.journal = Journal(self.claim, self.runner, self._connection)
        self.clock = Clock(self.claim, self._connection)
        self.has_written = False
        # The send time of the first signal that this pass took for a wait which an earlier pass had begun.
        self.signalled_at: int | None = None

    @property
    def workflow(self) -> Definition:
        return registry.workflows[self.run.workflow, self.run.version]

    @property
    def origin(self) -> str:
        """Random text that stays the same for as long as the history lasts, through rewinds too."""
        return self.rewind_state.origin or self.run.generation

    def codec(self, codec: Codec) -> Codec:
        """Return the variant of the codec that this run's format uses."""
        return codec if self.run.has_format_3_rules else codec.json_only

    def broke_rule(self, error: str) -> None:
        """Block the run over something that workflow code must not do. A run of format 1 or 2 is not blocked."""
        if not self.run.has_format_3_rules:
            if self.broken_rules is not None:
                self.broken_rules.append(error)
            return
        # The pass may be unwinding through a `finally` block. Replace its outcome, or the broken rule would be found
        # only when that block runs for real.
        if self.outcome and (self.outcome.status == "suspended" or self.outcome.continuation):
            self.outcome = None
        self.block(error)

    @property
    def is_replaying(self) -> bool:
        """Whether the running code may have run before, or is only unwinding, so that it should not log."""
        return self.replay_only or self.outcome is not None or self.mode.may_be_replaying

    def check_call(self) -> "Pass":
        """Raise if a durable call is not allowed here, or else return the pass. Every durable call starts here."""
        step = running_attempt.get(None)
        if step is not None and step.current is self:
            raise ConfigError("A durable call was made inside a step. Move it to the workflow's own function.")
        if threading.get_ident() != self._thread:
            raise ConfigError("A durable call was made from another thread. Make it in the workflow's own.")
        if self.outcome:
            if self.will_not_unwind():
                # No exception can leave `while True: try: ctx.sleep(...) except: pass`, so abandon the greenlet.
                stacks.strand()
            raise WorkflowSuspended
        for each, depth in self._atomic_depths:
            if len(each.atomic_blocks) > depth:
                raise ConfigError(
                    "A durable call was made inside atomic(), where its checkpoint could be rolled back. "
                    "Move the transaction into a step, with @step(atomic=True)."
                )
        return self

    def will_not_unwind(self) -> bool:
        """Count a call that is made while the pass unwinds. After too many, block the run and return True."""
        self._swallowed += 1
        if self._swallowed <= _MAX_SWALLOWED + self.mode.unwinding_calls:
            return False
        self.outcome = outcomes.blocked(self.run, mismatches.SWALLOWS_SUSPENSION)
        return True

    def advance(self, kind: str, name: str, arguments: Values | None = None) -> Entry:
        """Return the checkpoint of the branch's next call: the recorded one, or a new one.

        Validate the call before this, or a replay would differ. If the checkpoint is not settled, the caller settles it
        and then calls `mode.deliver()`. With `arguments`, the checkpoint matches only a call with those arguments.
        """
        mode = self.mode
        if mode.in_branches:
            mode.begin_call(kind)
        self.calls += 1
        if not self.calls % _CALLS_BEFORE_YIELDING and waiting.is_on_shared_thread():
            waiting.sleep(0)
        if self._raised:
            self._raised = []
        path = None if self.undoing else self.branch.next_path()
        entry = self.history.take_undo() if path is None else self.history.take(path)
        if entry is None:
            entry = Entry(self.run.run_id, 0, kind, name, path=path)
        elif entry.kind != kind or entry.name != name:
            self.stop(self.mismatch(entry, f'asks for {kind} "{name}"'))
        if self.on_call:
            self.on_call(entry)
        if arguments is not None:
            self.check_arguments(entry, arguments)
        if entry.status == "completed" and not mode.in_branches:
            self.branch.uncounted.append(entry)
        else:
            entry.number = self.branch.count(kind, name)
            mode.enter(entry)
        return entry

    def check_arguments(self, entry: Entry, arguments: Values) -> None:
        """Stamp a new checkpoint with the call's arguments, or block the run if a recorded one is another call's."""
        if self.stamps is None:
            return
        try:
            if entry.status != NEW:
                self.stamps.check_recorded(entry, arguments)
            elif not self.journal.cancelling:
                self.stamps.stamp_new(entry, arguments)
        except Mismatch as mismatch:
            self.stop(outcomes.blocked(self.run, mismatch.message, failed_position=mismatch.entry.position))

    def peek(self) -> Entry | None:
        """Return the recorded checkpoint that `advance` would take, if there is one."""
        return self.history.peek(self.branch.peek_path())

    def check_limits(self) -> None:
        """Block the run if its history is too long or too large."""
        if self.calls > bounds.HISTORY_LENGTH:
            self.block(mismatches.too_long())
        if self.history.size > size_limit() and self.run.format > 1:
            self.block(mismatches.too_large())

    def mismatch(self, entry: Entry, found: str) -> Outcome:
        """Return the outcome for code that does not match `entry`. `found` says what the code does instead."""
        return outcomes.blocked(self.run, mismatches.differs(entry, found))

    def stop(self, outcome: Outcome) -> NoReturn:
        """End the pass by raising WorkflowSuspended. If the pass has an outcome already, that one stands."""
        self.outcome = self.outcome or outcome
        raise WorkflowSuspended

    def close(self) -> None:
        """Refuse any further durable call, and drop the references that form cycles."""
        self.outcome = outcomes.REPLAYED
        # The pass and its mode refer to each other. With that cycle, only the garbage collector could free a pass, and
        # it would be kept busy.
        del self.mode.current
        self.undo_steps = []
        self.stamps = None

    def interrupt(self, error: BaseException) -> None:
        """Note that something such as Ctrl-C is ending the pass, so that a step in a `finally` block does not run."""
        if not isinstance(error, WorkflowSuspended):
            self.interruption = self.interruption or error
        self.outcome = self.outcome or outcomes.REPLAYED

    def block(self, error: str) -> NoReturn:
        """End the pass, and block the run with this error."""
        self.stop(outcomes.blocked(self.run, error))

    def note_source(self, error: E, entry: Entry) -> E:
        """Remember which checkpoint `error` comes from, for retry() to reopen."""
        self._raised.append((error, entry.position))
        error_sources.mark(error, entry)
        return error

    def position_behind(self, error: BaseException) -> int | None:
        """Return the position of the checkpoint that raised `error` or its cause.

        Return None if the workflow has made any call since, because the failure may have led to that call.
        """
        causes = [error, error.__cause__]
        for cause in causes:
            causes += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
        for raised, position in self._raised:
            # asyncio creates the TimeoutError of a timer itself, so that error can be matched only by its type.
            if any(each is raised or type(each) is type(raised) is TimeoutError for each in causes):
                return position
        return None

    @property
    def is_making_own_queries(self) -> bool:
        """Whether the pass is inside `engine_queries()`."""
        return self._session is not None and self._session.for_engine

    def engine_queries(self) -> "_EngineQueries":
        """Return a context manager for the engine's own queries, which stops the pass on a fault or a lost lease.

        The workflow must never see those errors, since it could catch them.
        """
        return _EngineQueries(self, self._session)

    @property
    def _failed_passes(self) -> int:
        """The number of failed passes since the run last made progress."""
        return 0 if self.has_written else self.run.failed_passes

    @property
    def failed_passes_to_keep(self) -> int:
        """The count of failed passes to store if the run is handed back.

        It stays above 0 until every interrupted step has had an attempt. That tells the next pass to finish such a
        step, even in a branch that has lost.
        """
        return max(self._failed_passes, 1 if self.interrupted_steps else 0)

    def waiting_detail(self, entry: Entry, detail: dict[str, Any]) -> str:
        """Encode the detail of a step that has to wait. Mark an interrupted one, so that later passes know of it."""
        return dumps({**detail, "interrupted": True} if entry.call_path in self.interrupted_steps else detail)

    def failed_pass(self, reason: str) -> Outcome:
        """Return the outcome that counts this pass as failed, and has the run retried."""
        return outcomes.failed_pass(self._failed_passes, reason)

    def dropped(self, fault: BaseException) -> Outcome:
        """Recover from a database fault, and return the outcome that has the run retried."""
        waiting.call_blocking(faults.recover, fault)
        return self.failed_pass(f"a database fault: {first_line(message_of(fault))}")

    def is_databases_fault(self, error: BaseException) -> bool:
        """Return whether an error from user code is to be blamed on the database.

        An ambiguous error is, for the first few failed passes. Those are counted in the database, so the count does not
        rise while the database cannot be written to.
        """
        blame = faults.blame_for(error)
        return blame > Blame.DOUBTFUL or (blame is Blame.DOUBTFUL and self._failed_passes < _MAX_DOUBTFUL_PASSES)

    def is_own_fault_by_now(self, error: BaseException) -> bool:
        """Return whether a step has met this fault so often in a row, on a working database, that it is the cause."""
        return faults.blame_for(error) is Blame.LIKELY and self._failed_passes >= bounds.FREE_REPEATS

    def stop_if_databases_fault(self, error: BaseException) -> None:
        if self.is_databases_fault(error):
            self.stop(self.dropped(error))

    @contextmanager
    def transaction(self, entry: Entry) -> Iterator[int]:
        """Lock the run, for a checkpoint that commits together with other rows. Yield the time.

        The caller must be `@blocking`, like every function that makes a query for a pass.
        """
        self.history.assign_position(entry)
        with self.engine_queries(), self.journal.fenced() as now:
            self.mode.stop_if_cancelling()
            yield now

    def record(self, entry: Entry, status: str, took: int = 0) -> None:
        """Set the checkpoint's status, and write it through the mode."""
        entry.status = status
        self.mode.write(entry, took)

    def complete(self, entry: Entry, result: str | None = None) -> None:
        """Record the checkpoint as completed, with this result."""
        entry.result = result
        self.record(entry, "completed")

    def write(self, writes: Sequence[tuple[Entry, int]]) -> None:
        """Write checkpoints at once, bypassing the mode. Each is paired with how long its work took."""
        with self.engine_queries():
            self.journal.record(writes)
        for entry, _ in writes:
            self.note_written(entry)

    def note_written(self, entry: Entry) -> None:
        """Note that a checkpoint has been written, and so that the run has made progress."""
        self.has_written = True
        self.history.note_written(entry)

    def once(self, kind: str, name: str, work: Callable[[Entry, int], Any], arguments: Values | None = None) -> Any:
        """Do `work(entry, now)` in the transaction of its checkpoint, and return its result on every pass."""
        return stored.loads(self.once_encoded(kind, name, lambda entry, now: dumps(work(entry, now)), arguments))

    def once_encoded(
        self, kind: str, name: str, work: Callable[[Entry, int], str], arguments: Values | None = None
    ) -> str:
        """Do the same as `once`, for a result that is already encoded as text."""
        entry = self.advance(kind, name, arguments)
        if entry.status != "completed":
            self._complete_with(entry, work)
            self.mode.deliver(entry)
        return entry.result or "null"

    @waiting.blocking
    def _complete_with(self, entry: Entry, work: Callable[[Entry, int], str]) -> None:
        with self.transaction(entry) as now:
            self.complete(entry, work(entry, now))

    def add_undo_step(self, undo: Callable[[], object]) -> None:
        """Register an undo step. The run's first one is noted on its row, for `cancel()` to find."""
        run = self.run
        is_first = not (self.undo_steps or run.has_undo)
        self.undo_steps.append(undo)
        if is_first and run.has_format_3_rules and not self.replay_only:
            with self.engine_queries():
                self.journal.note_undo()

    def now(self) -> int:
        """Read the database's clock."""
        with self.engine_queries():
            return self.clock.now()

    def now_or_later(self) -> int:
        """Return the time or slightly later, usually without a query."""
        with self.engine_queries():
            return self.clock.now_or_later()

    @property
    def is_past_deadline(self) -> bool:
        """Whether the deadline has come, and the run has yet to be stopped. Undo steps have no deadline."""
        if self.deadline_at is None or self.undoing or self.journal.cancelling:
            return False
        return self.clock.estimate() >= self.deadline_at

    def before_step(self) -> None:
        """Stop the pass unless a step may start: it needs a running worker, the lease, time, and no cancel or pause."""
        if self.runner.stopping or self.is_past_deadline:
            self.stop(outcomes.HANDED_BACK)
        if not self.journal.is_vouched_for():
            with self.engine_queries():
                self.journal.confirm()
        self.mode.stop_if_cancelling()
        if self.claim.lease.is_paused:
            self.stop(outcomes.paused(self.run))

    def run_attempt(self, attempt: StepAttempt) -> None:
        """Run an attempt on the pass's connections. Hand the run back if there is no slot for it."""
        if not self.runner.run_attempt(attempt, self.connections):
            self.before_step()
            self.stop(outcomes.no_slot(self.run))

    @cached_property
    def redelivered(self) -> RedeliveredSignals:
        """The signals that a rewind has given to the run again. The first use may make a query."""
        for each in hooks.of(RunHooks) if self.run.rewind_state else ():
            found = waiting.call_blocking(each.redelivered_signals, self.run)
            if found is not None:
                return found
        return RedeliveredSignals()

    @cached_property
    def patches(self) -> dict[str, bool]:
        """The run's answers to `ctx.patched()` so far, by patch id."""
        return dict(json.loads(self.run.patches or "{}"))

    def patched(self, patch_id: str) -> bool:
        """Return whether the run takes the patched code. The first answer for each id is stored, and never changes."""
        if patch_id not in self.patches:
            self.patches[patch_id] = not self.mode.is_known_replay
            if not self.replay_only:
                self._save_patches()
        return self.patches[patch_id]

    @waiting.blocking
    def _save_patches(self) -> None:
        with self.engine_queries(), self.journal.fenced():
            run_store.save_patches(self.run.run_id, self.patches)


class _EngineQueries:
    """Implements `Pass.engine_queries()`. It is entered for each step, and a generator costs several times more."""

    __slots__ = ("_pass", "_session", "_was_for_engine")

    def __init__(self, current: Pass, session: sessions.Session | None) -> None:
        self._pass = current
        self._session = session

    def __enter__(self) -> None:
        if self._session:
            self._was_for_engine = self._session.for_engine
            self._session.for_engine = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._session:
            self._session.for_engine = self._was_for_engine
        if isinstance(error, LeaseLost):
            self._pass.stop(outcomes.LEASE_LOST)
        if isinstance(error, UnreadableValueError):
            self._pass.block(str(error))
        if isinstance(error, Error):
            self._pass.stop(self._pass.dropped(error))
        if error is not None and not isinstance(error, Exception):
            self._pass.interrupt(error)
