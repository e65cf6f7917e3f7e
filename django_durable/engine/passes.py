"""The state of one pass: where it is in the history, and whether it has begun to unwind."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn, TypeVar

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.functional import cached_property

from django_durable import bounds, conf, db, hooks
from django_durable.db import faults, sessions
from django_durable.db.faults import Blame
from django_durable.definition import registry
from django_durable.definition.definitions import Definition
from django_durable.engine import error_sources, mismatches, outcomes, stacks
from django_durable.engine.call_paths import Branch
from django_durable.engine.checks.stamps import Mismatch, Stamps, Values
from django_durable.engine.current_attempt import StepAttempt, running_attempt
from django_durable.engine.history import NEW, Entry, History
from django_durable.engine.journal import Journal, LeaseLost
from django_durable.engine.middleware_stack import MiddlewareStack
from django_durable.engine.outcomes import Outcome, WorkflowSuspended
from django_durable.engine.pass_clock import Clock
from django_durable.engine.runner import Runner
from django_durable.errors import ConfigError, first_line, message_of
from django_durable.payloads import Codec, dumps, stored
from django_durable.runs import store as run_store
from django_durable.runs.checkpoint_model import SETTLED
from django_durable.runs.hooks import RunHooks
from django_durable.runs.leases import Claim
from django_durable.runs.redelivery import RedeliveredSignals
from django_durable.runs.rewind_state import RewindState

E = TypeVar("E", bound=BaseException)

# A workflow that has swallowed this many suspensions is doing so in a loop.
_SWALLOWED = 100
# How often in a row an error that may be either's is put down to the database, before it is put down to the code.
_DOUBTS = 3
_NOT_LOADED = History([])


class Pass:
    def __init__(
        self, claim: Claim, runner: Runner, wrappers: Sequence[BaseDatabaseWrapper], *, replay_only: bool = False
    ) -> None:
        alias = db.alias()
        self._connection = connection = next(each for each in wrappers if each.alias == alias)
        self.claim = claim
        self.runner = runner
        self.connections = wrappers
        self.replay_only = replay_only
        self.begin_claim()
        self.middleware = MiddlewareStack(claim.run, runner.interruptions) if conf.get().middleware else None
        self.history = _NOT_LOADED
        # None until the workflow's function is called, and for a run of format 1 or 2.
        self.stamps: Stamps | None = None
        # For a caller that asks: what a run of format 1 or 2 does that would block a later one.
        self.broken_rules: list[str] | None = None
        self.mode = SequentialMode(self)
        # Whose turn it is.
        self.branch = Branch()
        self.outcome: Outcome | None = None
        self.interruption: BaseException | None = None
        self.most_branches = 0
        # The `seen` of the latest outcome that a branch was shown.
        self.shown = 0
        self.rewind_state = RewindState.read(claim.run.rewind_state)
        # The run's end has to close approvals or waits.
        self.leaves_open = False
        self.undoing = False
        # For a caller that asks: the codec of the latest wait on each token.
        self.schemas: dict[str, Any] | None = None
        self.undo_steps: list[Callable[[], object]] = []
        # What features keep for the length of the pass, each under a key of its own.
        self.feature_state: dict[str, Any] = {}
        self._depths = [(each, len(each.atomic_blocks)) for each in wrappers]
        self._thread = threading.get_ident()
        self._session = sessions.of(connection)
        self._calls = self._swallowed = 0
        # The errors that checkpoints have raised since the latest call.
        self._raised: list[tuple[BaseException, int]] = []

    def begin_claim(self) -> None:
        """Set what lasts for one claim. A pass that lingers has several."""
        self.run = self.claim.run
        self.journal = Journal(self.claim, self.runner, self._connection)
        self.clock = Clock(self.claim, self._connection)
        self.has_written = False
        # When the first of the signals was sent that it took for waits which earlier passes had begun.
        self.signalled_at: int | None = None

    @property
    def workflow(self) -> Definition:
        return registry.workflows[self.run.workflow, self.run.version]

    @property
    def origin(self) -> str:
        """Random text that lasts as long as the history, through rewinds too."""
        return self.rewind_state.origin or self.run.generation

    def codec(self, codec: Codec) -> Codec:
        """Return the form of the codec that this run's format has."""
        return codec if self.run.has_format_3_rules else codec.json_only

    def broke_rule(self, error: str) -> None:
        """Block the run over something that workflow code must not do. An earlier format goes on."""
        if not self.run.has_format_3_rules:
            if self.broken_rules is not None:
                self.broken_rules.append(error)
            return
        # In a `finally` block on the way out, it would otherwise only be found when the block really ends.
        if self.outcome and (self.outcome.status == "suspended" or self.outcome.continuation):
            self.outcome = None
        self.block(error)

    @property
    def is_replaying(self) -> bool:
        return self.replay_only or self.outcome is not None or self.mode.is_behind

    def check_call(self) -> "Pass":
        """Every durable call starts here."""
        if (step := running_attempt.get(None)) is not None and step.current is self:
            raise ConfigError("A durable call was made inside a step. Move it to the workflow's own function.")
        if threading.get_ident() != self._thread:
            raise ConfigError("A durable call was made from another thread. Make it in the workflow's own.")
        if self.outcome:
            if self.will_not_unwind():
                # Nothing that is raised can leave `while True: try: ctx.sleep(...) except: pass`.
                stacks.strand()
            raise WorkflowSuspended
        for each, depth in self._depths:
            if len(each.atomic_blocks) > depth:
                raise ConfigError(
                    "A durable call was made inside atomic(), where its checkpoint could be rolled back. "
                    "Move the transaction into a step, with @step(atomic=True)."
                )
        return self

    def will_not_unwind(self) -> bool:
        """Count a call that is made while the pass unwinds. After too many, the run is blocked."""
        self._swallowed += 1
        if self._swallowed <= _SWALLOWED + self.mode.unwinding_calls:
            return False
        self.outcome = outcomes.blocked(self.run, mismatches.SWALLOWS)
        return True

    def advance(self, kind: str, name: str, arguments: Values | None = None) -> Entry:
        """Take the branch's next checkpoint. Whatever can refuse the call must do so first, or replay would differ.

        If it is not settled, the caller settles it, and then calls `mode.deliver()`.
        With `arguments`, the checkpoint belongs only to a call that has those.
        """
        mode = self.mode
        if mode.in_branches:
            mode.begin_call(kind)
        self._calls += 1
        if self._raised:
            self._raised = []
        path = None if self.undoing else self.branch.next_path()
        entry = self.history.take_undo() if path is None else self.history.take(path)
        if entry is None:
            entry = Entry(self.run.run_id, 0, kind, name, path=path)
        elif entry.kind != kind or entry.name != name:
            self.stop(self.mismatch(entry, f'asks for {kind} "{name}"'))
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
            self.stop(outcomes.blocked(self.run, mismatch.words, failed_position=mismatch.entry.position))

    def peek(self) -> Entry | None:
        """The checkpoint that `advance` would take, if there is one."""
        return self.history.peek(self.branch.coming_path())

    def check_limits(self) -> None:
        if self._calls > bounds.HISTORY_LENGTH:
            self.block(mismatches.too_long())
        if self.history.size > bounds.HISTORY_BYTES and self.run.format > 1:
            self.block(mismatches.too_large())

    def mismatch(self, entry: Entry, found: str) -> Outcome:
        return outcomes.blocked(self.run, mismatches.differs(entry, found))

    def stop(self, outcome: Outcome) -> NoReturn:
        self.outcome = self.outcome or outcome
        raise WorkflowSuspended

    def close(self) -> None:
        self.outcome = outcomes.REPLAYED
        # The two refer to each other. Left so, every pass would wait for the garbage collector, and keep it busy.
        del self.mode.current
        self.undo_steps = []
        self.stamps = None

    def interrupt(self, error: BaseException) -> None:
        """Something such as Ctrl-C is cutting the pass short. A `finally` step must not take that for its turn."""
        if not isinstance(error, WorkflowSuspended):
            self.interruption = self.interruption or error
        self.outcome = self.outcome or outcomes.REPLAYED

    def block(self, error: str) -> NoReturn:
        self.stop(outcomes.blocked(self.run, error))

    def note_source(self, error: E, entry: Entry) -> E:
        """Remember which checkpoint `error` comes from, for retry() to reopen."""
        self._raised.append((error, entry.position))
        error_sources.mark(error, entry)
        return error

    def position_behind(self, error: BaseException) -> int | None:
        """None if any call has been made since, which the failure may have brought about."""
        causes = [error, error.__cause__]
        for cause in causes:
            causes += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
        for raised, position in self._raised:
            # asyncio makes the error of a timer itself, so that is known only by its type.
            if any(each is raised or type(each) is type(raised) is TimeoutError for each in causes):
                return position
        return None

    @property
    def is_making_own_queries(self) -> bool:
        """Whether it is within `engine_queries()`."""
        return self._session is not None and self._session.for_engine

    def engine_queries(self) -> "_EngineQueries":
        """Around the engine's own queries: the workflow must never see, and so never catch, their faults."""
        return _EngineQueries(self, self._session)

    @property
    def _failed_passes(self) -> int:
        return 0 if self.has_written else self.run.failed_passes

    def put_back(self, reason: str) -> Outcome:
        return outcomes.put_back(self._failed_passes, reason)

    def dropped(self, fault: BaseException) -> Outcome:
        faults.recover(fault)
        return self.put_back(f"a database fault: {first_line(message_of(fault))}")

    def is_databases_fault(self, error: BaseException) -> bool:
        """For an error out of users' code. Since a drop is counted in the database, a sick one keeps the doubt."""
        blame = faults.blame_for(error)
        return blame is Blame.DATABASE or (blame is Blame.DOUBTFUL and self._failed_passes < _DOUBTS)

    def stop_if_databases_fault(self, error: BaseException) -> None:
        if self.is_databases_fault(error):
            self.stop(self.dropped(error))

    @contextmanager
    def transaction(self, entry: Entry) -> Iterator[int]:
        """For a checkpoint that commits together with other rows. It yields the time."""
        self.acquire_slot()
        self.history.place(entry)
        with self.engine_queries(), self.journal.fenced() as now:
            self.mode.stop_if_cancelling()
            yield now

    def record(self, entry: Entry, status: str, took: int = 0) -> None:
        entry.status = status
        self.mode.write(entry, took)

    def complete(self, entry: Entry, result: str | None = None) -> None:
        entry.result = result
        self.record(entry, "completed")

    def write(self, writes: Sequence[tuple[Entry, int]]) -> None:
        """Commit checkpoints here and now, each with how long it took."""
        with self.engine_queries():
            self.journal.record(writes)
        for entry, _ in writes:
            self.note_written(entry)

    def note_written(self, entry: Entry) -> None:
        self.has_written = True
        self.history.note_written(entry)

    def once(self, kind: str, name: str, work: Callable[[Entry, int], Any], arguments: Values | None = None) -> Any:
        """Do `work(entry, now)` in the transaction of its checkpoint, and return its result on every pass."""
        return stored.loads(self.once_encoded(kind, name, lambda entry, now: dumps(work(entry, now)), arguments))

    def once_encoded(
        self, kind: str, name: str, work: Callable[[Entry, int], str], arguments: Values | None = None
    ) -> str:
        """As `once`, for a result that is stored text."""
        entry = self.advance(kind, name, arguments)
        if entry.status != "completed":
            with self.transaction(entry) as now:
                self.complete(entry, work(entry, now))
            self.mode.deliver(entry)
        return entry.result or "null"

    def now(self) -> int:
        with self.engine_queries():
            return self.clock.now()

    def now_or_later(self) -> int:
        with self.engine_queries():
            return self.clock.now_or_later()

    def acquire_slot(self) -> None:
        """Before a step, or a query that another worker could make as well."""
        if not self.runner.has_room(self.claim):
            self.stop(outcomes.crowded_out(self.run))

    def before_step(self) -> None:
        self.acquire_slot()
        if self.runner.stopping:
            self.stop(outcomes.HANDED_BACK)
        if not self.journal.is_vouched_for():
            with self.engine_queries():
                self.journal.confirm()
        self.mode.stop_if_cancelling()

    @cached_property
    def redelivered(self) -> RedeliveredSignals:
        """The signals that a rewind has given to the run again. The first use may make a query."""
        for each in hooks.of(RunHooks):
            found = each.redelivered_signals(self.run)
            if found is not None:
                return found
        return RedeliveredSignals()

    @cached_property
    def patches(self) -> dict[str, bool]:
        return dict(json.loads(self.run.patches or "{}"))

    def patched(self, patch_id: str) -> bool:
        if patch_id not in self.patches:
            # Among branches, the next pass could not tell that this one had come no further.
            if not self.mode.in_branches:
                self.acquire_slot()
            self.patches[patch_id] = not self.mode.has_been_past
            if not self.replay_only:
                with self.engine_queries(), self.journal.fenced():
                    run_store.keep_patches(self.run.run_id, self.patches)
        return self.patches[patch_id]


class SequentialMode:
    """When a call may do its work, and how it waits. Primitives are written against this, and so only once.

    This one is for a workflow that is doing one thing at a time. `scheduler.py` has the one for branches.
    """

    in_branches = False
    # How many calls `finally` blocks may fairly make on the way out, beyond those of one branch.
    unwinding_calls = 0

    def __init__(self, current: Pass) -> None:
        self.current = current

    @property
    def is_behind(self) -> bool:
        """Whether an earlier pass may have been past this point."""
        return not self.current.history.is_spent

    @property
    def has_been_past(self) -> bool:
        """Whether an earlier pass is known to have been past this point."""
        return self.is_behind

    @property
    def has_followers(self) -> bool:
        """Whether checkpoints exist that may rest on what the workflow makes of the latest outcome."""
        return not self.current.history.is_spent

    def begin_call(self, kind: str = "") -> None:
        """Raises if the caller's branch has been cancelled."""

    def enter(self, entry: Entry) -> None:
        """Returns when the workflow is to see the recorded outcome, or the call is to do its work."""
        if entry.status in SETTLED:
            return
        current = self.current
        if entry.status == NEW:
            entry.position = current.history.length + 1
            if (unused := current.history.unused) and not (unused.kind == "undo" and current.journal.cancelling):
                current.stop(current.mismatch(unused, f'asks for {entry.kind} "{entry.name}"'))
        self.stop_if_cancelling()
        if current.replay_only:
            current.stop(outcomes.REPLAYED)
        if not current.undoing:
            current.check_limits()

    def stop_if_cancelling(self) -> None:
        if self.current.journal.cancelling and not self.current.undoing:
            self.current.stop(outcomes.CANCELLED)

    def write(self, entry: Entry, took: int) -> None:
        """Returns once the checkpoint is committed, unless it is part of a transaction."""
        current = self.current
        current.runner.between_steps(current.claim, current.connections)
        current.write([(entry, took)])

    def deliver(self, entry: Entry) -> None:
        """Returns when the workflow is to see the outcome that has just been recorded."""

    def is_due(self, entry: Entry) -> bool:
        """Whether a checkpoint that waits for a time may go on without a `pause`."""
        with self.current.engine_queries():
            return self.current.clock.has_come(entry.wake_at or 0)

    def pause(self, entry: Entry, note: str, after_commit: Callable[[], None] | None = None) -> None:
        """Returns once its wake time has come or it has a signal, if that is in this pass."""
        self.current.stop(outcomes.dispatched(self.current.run, outcomes.suspended(note, entry.wake_at), after_commit))

    def perform(self, entry: Entry, work: StepAttempt) -> None:
        self.current.before_step()
        work.run(self.current.connections)

    def listening(self, tokens: Sequence[str]) -> AbstractContextManager[object]:
        """Around a whole wait."""
        return nullcontext()

    def listens_on(self, token: str) -> bool:
        return False

    def must_look(self, entry: Entry, tokens: int) -> bool:
        """Whether a wait has to go to the database before its `pause`."""
        return True

    def give_up(self, entry: Entry) -> NoReturn:
        """End a call because its branch, or else its run, has been cancelled."""
        with self.current.engine_queries():
            self.current.journal.confirm()
        self.stop_if_cancelling()
        self.current.stop(outcomes.HANDED_BACK)


class _EngineQueries:
    """A class, since it is entered for each step, and a generator costs several times as much."""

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
        if error is not None and not isinstance(error, Exception):
            self._pass.interrupt(error)
