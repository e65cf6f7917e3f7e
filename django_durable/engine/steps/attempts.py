"""One attempt of a step: the call, its transaction and its time limit."""

import asyncio
import contextvars
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from math import inf
from types import FunctionType
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import db, hooks, instants, log, tenancy, waiting
from django_durable.db import faults, locking, revoking, sessions
from django_durable.definition.steps import StepOptions
from django_durable.engine import middleware_stack, stacks
from django_durable.engine.current_attempt import running_attempt
from django_durable.engine.history import NEW, Entry
from django_durable.engine.hooks import PassHooks, ProgressStore, StepProgress, StepStreams, StreamWriter
from django_durable.engine.journal import LeaseLost
from django_durable.engine.passes import Pass
from django_durable.engine.runner import StepCall
from django_durable.engine.steps import abandoned_attempts, attempt_log, step_loop, transactions
from django_durable.engine.steps.step_info import StepInfo
from django_durable.engine.steps.watched_inputs import WatchedInputs
from django_durable.errors import FAILURES, ConfigError
from django_durable.names import digest
from django_durable.payloads import Codec
from django_durable.runs import run_sql
from django_durable.waiting import Wakeup

# How many seconds a cancelled coroutine has to unwind, before its thread is abandoned.
_UNWIND_SECONDS = 1.0
# Seconds between checks of whether a cancellable step's run has been cancelled.
_CANCEL_POLL_SECONDS = 0.4
# Guards the opening of an attempt's stream and of its progress. Whichever of its threads needs one first opens it.
_opening_lock = threading.Lock()


class _WritesDiscarded(Exception):
    """Rolls back an atomic step that has called `discard_writes()`."""


def current_step() -> StepInfo:
    """Return the running step's run, attempt number (from 1), and a key that is the same on every attempt."""
    attempt = running_attempt.get(None)
    if not isinstance(attempt, Attempt):
        raise ConfigError("current_step() was called outside a step. Call the function through ctx.step().")
    entry = attempt.entry
    run = attempt.current.run
    return StepInfo(entry.run_id, entry.name, entry.attempts, attempt.idempotency_key, run.workflow, lambda: attempt)


def _is_async(fn: Callable[..., Any]) -> bool:
    """Return whether `fn` is an `async def`, or a partial or a callable object that leads to one."""
    while isinstance(fn, partial):
        fn = fn.func
    if type(fn) is FunctionType and not vars(fn):
        return bool(fn.__code__.co_flags & inspect.CO_COROUTINE)
    return iscoroutinefunction(fn) or iscoroutinefunction(type(fn).__call__)


class Attempt:
    """One attempt of a step.

    After `run`, either `error` is set or `entry` has the result, which may be recorded already. If
    `may_begin` returned False, nothing has happened and `has_begun` is False. If the attempt `was_forbidden`, it has
    begun but has not called the step.
    """

    def __init__(
        self,
        current: Pass,
        entry: Entry,
        names: tuple[str, ...],
        options: StepOptions,
        codec: Codec,
        call: StepCall,
        inputs: WatchedInputs | None,
        may_begin: Callable[[], bool] | None,
    ) -> None:
        self.current = current
        self.names = names
        # Copy the checkpoint, because an attempt that timed out may still write to its copy when the next one begins.
        self.entry = Entry(
            entry.run_id,
            entry.position,
            entry.kind,
            entry.name,
            status="completed",
            error=entry.error,
            detail=entry.detail,
            attempts=entry.attempts + 1,
            path=entry.path,
            seen=entry.seen,
            began_after=entry.began_after,
            stamp=entry.stamp,
        )
        self.error: BaseException | None = None
        self.engine_error: BaseException | None = None
        self.is_timed = options.timeout is not None
        self.is_async = not options.atomic and _is_async(call.fn)
        self.took = 0
        self.has_begun = False
        # `is_still_allowed()` turned False while the step's progress or stream was being read.
        self.was_forbidden = False
        self.overran = False
        self.is_cancelled = False
        self.lost_passes_connections = False
        # The checkpoint began before this attempt, so its times do not tell how long the attempt took.
        self._has_waited = entry.status != NEW
        self._options = options
        self._codec = codec
        self._call = call
        self._inputs = inputs
        self.watch = inputs.watch if inputs else None
        self.recorded_callbacks: list[Callable[[BaseException | None], object]] = []
        self._may_begin = may_begin
        self._started = 0.0
        # Acquired by whichever comes first, the attempt's result or its timeout, and never released.
        self._finish_lock = threading.Lock()
        # An atomic step has committed its checkpoint.
        self.is_recorded = False
        self.callback_errors: list[BaseException] = []
        self.discards_writes = False
        self._has_awaited = False
        self._task: asyncio.Task[Any] | None = None
        self._helpers: list[step_loop.Helper] = []
        self._lent: Sequence[BaseDatabaseWrapper] = ()
        self._error_in_thread: BaseException | None = None
        self._stream: StreamWriter | None = None
        self._progress: ProgressStore | None = None
        self._has_ended = False
        self._in_transaction = False

    @property
    def idempotency_key(self) -> str:
        """A key that is the same for every attempt of this call."""
        entry = self.entry
        run = self.current.run
        # The key derives from the call's names, since a patch or an undo step can give its position to another call.
        generation = self.current.rewind_state.generations.get(entry.call_path, run.generation)
        by_position = run.format == 1 and entry.seen is None
        return f"{generation}-{entry.position}" if by_position else digest(generation, *self.names)

    @property
    def _elapsed(self) -> float:
        """Seconds since the attempt began, without the time spent waiting for a connection."""
        return time.monotonic() - self._started - sum(map(sessions.connection_wait_seconds, self._lent))

    def is_still_allowed(self) -> bool:
        """Return whether the pass still has its lease, and no cancel, pause or deadline has come."""
        current = self.current
        if not current.journal.still_allows_step():
            return False
        # Another branch may have been the first to see the cancel, so compare with the claim.
        is_cancelled = current.journal.cancelling and not (current.run.cancelling or current.undoing)
        return not (is_cancelled or current.is_past_deadline)

    def run(self, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        """Run the attempt, in its own thread if it has a timeout or is cancellable. Keep any exception in `error`."""
        try:
            self._run(wrappers)
        except BaseException as error:
            # The engine's own work around the step has failed, which must not be recorded as the step's fault.
            self.engine_error = error

    def _run(self, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        # This comes before the attempt, so that progress which cannot be read is not the step's fault.
        reads_progress = not self._options.atomic and hooks.only(StepProgress).may_have_progress(self.current)
        if reads_progress:
            waiting.call_blocking(self.progress_store().load)
        if self._may_begin and not self._may_begin():
            if self.watch:
                self.watch.end()
            return
        self.has_begun = True
        if self.watch:
            self.watch.begin()
        current = self.current
        runner = self.current.runner
        options = self._options
        token = running_attempt.set(self)
        self._started = time.monotonic()
        self._in_transaction = any(each.in_atomic_block and each.alias == db.alias() for each in wrappers)
        try:
            takes_over_stream = not options.atomic and hooks.only(StepStreams).may_have_stream(current)
            if takes_over_stream:
                waiting.call_blocking(self._open_stream().take_over)
            if reads_progress or takes_over_stream:
                # Those queries can wait for seconds.
                if not self.is_still_allowed():
                    self.was_forbidden = True
                    return
                self._started = time.monotonic()
            with runner.around_attempt(current.claim, self._call):
                # Another thread could not work in the caller's transaction.
                if not (options.timeout or options.cancellable) or runner.keeps_steps_here or db.in_transaction():
                    self._perform(wrappers)
                else:
                    self._perform_in_thread(wrappers)
        except BaseException as error:
            if self.is_recorded and isinstance(error, FAILURES):
                self.callback_errors.append(error)
            else:
                self.error = error
        finally:
            running_attempt.reset(token)
            if self.error is not None:
                self._note_changes()
            for helper in list(self._helpers) if self.overran else ():
                self._abandon(helper.ended, helper.wrappers)
            self.took = round(max(self._elapsed, 0) * instants.SECOND)
            self._close_stream()

    def _note_changes(self) -> None:
        if self._inputs:
            self._inputs.note_changes(self.entry, self._call.fn)

    def report_recorded(self, error: BaseException | None) -> None:
        """Call what the step has registered with `on_recorded()`."""
        while self.recorded_callbacks:
            try:
                waiting.call_blocking(self._call_as_tenant, self.recorded_callbacks.pop(0), error)
            except Exception as failure:
                log.failure(self.current.run, failure, "step %r: an on_recorded callback raised", self.entry.name)

    def _call_as_tenant(self, callback: Callable[[BaseException | None], object], error: BaseException | None) -> None:
        with tenancy.activated_if_any(self.current.run.tenant):
            callback(error)

    def emit(self, chunk: Any) -> None:
        """Add a chunk to the step's stream. A chunk that comes after the attempt has ended is dropped."""
        if self._options.atomic:
            raise ConfigError(
                f'Step "{self.entry.name}" is atomic, so it cannot emit: readers would see what may yet be rolled '
                "back. Emit from a step that is not atomic."
            )
        with _opening_lock:
            if self._has_ended:
                return
            stream = self._stream or self._open_stream()
        stream.emit(chunk)

    def replace_stream(self, key: str) -> None:
        """Emit under `key` from now on, in place of whatever was emitted under it."""
        if self._options.atomic:
            raise ConfigError(f'Step "{self.entry.name}" is atomic, so it has no stream.')
        with _opening_lock:
            if self._has_ended:
                return
            stream = self._stream or self._open_stream()
        stream.replace(digest(self.current.origin, key))

    def progress_store(self) -> ProgressStore:
        """Return the store of the step's progress, which all of the step's threads share."""
        if self._progress is None:
            opened = hooks.only(StepProgress).open(self.current, self.entry, self.idempotency_key)
            with _opening_lock:
                self._progress = self._progress or opened
        return self._progress

    def save_progress(self, value: Any) -> None:
        name = self.entry.name
        if self._options.atomic:
            raise ConfigError(
                f'Step "{name}" is atomic, so it cannot save its progress: a crash rolls back all of its work. '
                "Make it an ordinary step, and put each batch in transaction.atomic() with its save_progress()."
            )
        if self._has_ended:
            raise ConfigError(f'This attempt of step "{name}" has ended or timed out, so it cannot save its progress.')
        self.progress_store().save(value)

    def discard_writes(self) -> None:
        if not self._options.atomic:
            raise ConfigError(f'Step "{self.entry.name}" is not atomic, so its writes cannot be discarded.')
        self.discards_writes = True

    def _open_stream(self) -> StreamWriter:
        streams = hooks.only(StepStreams)
        self._stream = streams.open(self.current, self.entry, self.idempotency_key, in_transaction=self._in_transaction)
        return self._stream

    def _close_stream(self) -> None:
        """Wait until the emitted chunks are stored. A failure to store them becomes the attempt's error."""
        with _opening_lock:
            self._has_ended = True
        if self._stream:
            try:
                waiting.call_blocking(self._stream.close)
            except BaseException as error:
                # Do not replace an exception that is ending the process.
                if self.error is None or isinstance(self.error, FAILURES):
                    self.error = error

    def cancel(self) -> None:
        """Mark a cancellable attempt as cancelled, and cancel its task if it is async. Any thread may call this."""
        if self._options.cancellable and not self.is_cancelled:
            self.is_cancelled = True
            task = self._task
            if task:
                task.get_loop().call_soon_threadsafe(task.cancel)

    def _perform(self, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        """Call the step in this thread, as the run's tenant and inside the middleware."""
        work: Callable[[], Any] = partial(
            sessions.call_with_transaction_cleanup,
            wrappers,
            partial(self._perform_atomically if self._options.atomic else self._call_function, wrappers),
            strict=self.current.run.has_format_3_rules,
        )
        middleware = self.current.middleware
        if middleware:
            work = partial(middleware.around_step, current_step(), wrappers, work)
        if self.current.run.tenant is None:
            work()
        else:
            middleware_stack.as_tenant(self.current.run, wrappers, work)

    def _perform_atomically(self, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        """Call the step and write its checkpoint in one transaction.

        Other databases that the step has used commit just before, once nothing but a crash can undo the checkpoint.
        """
        run = self.current.run
        journal = self.current.journal
        outermost = not db.in_transaction()
        token = journal.lease.token
        began = time.monotonic()
        if outermost and run.follows_interruption:
            locking.evict_earlier_steps(run.run_id, token)
        others = transactions.OtherDatabases(wrappers if run.has_format_3_rules else ())
        timeouts = locking.TransactionTimeouts()
        with suppress(_WritesDiscarded), timeouts, run_sql.long_transaction() as waited, others:
            if outermost:
                locking.mark_atomic_step(run.run_id, token)
            if waited or journal.lease.may_have_lapsed(began):
                journal.confirm()
            db.connection().on_commit(self._note_commit)
            with others.joined(), sessions.leaving_no_block_open(db.connection()):
                self._call_function(wrappers)
            if self.discards_writes:
                raise _WritesDiscarded
            self._record_in_transaction(outermost, timeouts)

    def _record_in_transaction(self, outermost: bool, timeouts: locking.TransactionTimeouts) -> None:
        """Write an atomic step's checkpoint, as the last statement of its transaction."""
        # Lock the run last. Locking it first would deadlock with a view that saves a row and then cancels the run.
        if outermost:
            timeouts.set()
            transactions.collect_callback_errors(self.callback_errors)
        self.current.history.assign_position(self.entry)
        try:
            with sessions.for_engine(db.connection()):
                self.current.journal.record_last(self.entry, round(self._elapsed * instants.SECOND))
        except LeaseLost:
            # If someone else ended the lease, the write of this error is fenced off too.
            raise ConfigError(
                "An atomic step cancelled its own run, and so was rolled back. Cancel in a step that is not atomic."
            ) from None

    def _note_commit(self) -> None:
        self.is_recorded = True

    def _call_function(self, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        """Call the step's function and encode its result. Raise TimeoutError if it took too long."""
        with self._inputs.loaded(self._call) if self._inputs else nullcontext(self._call) as call:
            value = call.fn(*call.args, **call.kwargs)
            if inspect.isawaitable(value):
                self._has_awaited = True
                runner = self.current.runner
                step = step_loop.Step(
                    call.name,
                    self._helpers,
                    partial(runner.between_queries, wrappers),
                    runner.around_helper,
                    self.current.run.tenant,
                )
                value = step_loop.run(step, partial(self._await, value))
            self.entry.result = self._codec.encode(value, f'The result of step "{call.name}"')
        limit = self._options.timeout
        if limit is not None and (self._elapsed > limit or not self._finish_lock.acquire(False)):
            raise self._time_out()
        self._note_changes()
        if self._has_waited:
            took = round(max(self._elapsed, 0) * instants.SECOND)
            self.entry.detail = attempt_log.with_success(self.entry.detail, took)

    async def _await(self, value: Awaitable[Any]) -> Any:
        """Await an async step's result, in a task that `cancel()` can reach."""
        limit = self._options.timeout
        self._task = asyncio.current_task()
        if self.is_cancelled and self._task:
            self._task.cancel()
        try:
            return await (self._await_within(value, limit) if limit else value)
        finally:
            self._task = None

    async def _await_within(self, value: Awaitable[Any], limit: float) -> Any:
        """Await the result, and cancel it at the timeout."""
        timer: asyncio.TimerHandle | None = None

        def check_timeout() -> None:
            nonlocal timer
            # Check again when the timer fires, since time spent waiting for a connection does not count.
            left = limit - self._elapsed
            if left > 0:
                timer = asyncio.get_running_loop().call_later(left, check_timeout)
            else:
                deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                check_timeout()
                return await value
        except TimeoutError:
            if deadline.expired():
                raise self._time_out() from None
            raise
        finally:
            if timer:
                timer.cancel()

    def _perform_in_thread(self, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        """Call the step in another thread, while this one enforces the timeout and polls for a cancel."""
        runner = self.current.runner
        context = contextvars.copy_context()
        ended = Wakeup()
        lent = runner.connections_to_lend(wrappers)
        self._lent = lent
        self._started -= sum(map(sessions.connection_wait_seconds, lent))
        for each in lent:
            each.inc_thread_sharing()

        def work() -> None:
            context.run(self._thread_main, context, lent, wrappers)
            ended.set()

        runner.in_thread(work)
        is_in_time = False
        try:
            is_in_time = self._wait_for_thread(ended) or (self._has_awaited and ended.wait(_UNWIND_SECONDS))
        finally:
            abandoned = not is_in_time and self._finish_lock.acquire(False)
            if abandoned:
                self._abandon(ended, lent)
                self.lost_passes_connections = lent is self.current.connections
                runner.after_losing_connections(lent)
        if abandoned:
            raise self._time_out()
        ended.wait()
        for each in lent:
            each.dec_thread_sharing()
        stacks.adopt(context)
        if self._error_in_thread is not None:
            raise self._error_in_thread

    def _wait_for_thread(self, ended: Wakeup) -> bool:
        """Wait for the step's thread to end, polling for a cancel. Return False at the timeout."""
        limit = self._options.timeout or inf
        while (left := limit - self._elapsed) > 0:
            polls = self._options.cancellable and not self.is_cancelled
            if ended.wait(min(left, _CANCEL_POLL_SECONDS) if polls else min(left, 3600)):
                return True
            if polls and self.current.is_past_deadline and not self.current.runner.does_jobs_meanwhile:
                self._report_deadline()
            if polls and self.current.journal.is_cancelled(undoing=self.current.undoing):
                self.cancel()
        return False

    def _report_deadline(self) -> None:
        """Have the run stopped. After a fault of the database, the next poll tries again."""
        try:
            with sessions.for_engine(db.connection()):
                for each in hooks.of(PassHooks):
                    each.on_deadline(self.current)
        except Error as error:
            faults.recover(error)

    def _thread_main(
        self, context: contextvars.Context, lent: Sequence[BaseDatabaseWrapper], kept: Sequence[BaseDatabaseWrapper]
    ) -> None:
        """Call the step on the lent connections. Then close every connection that the pass does not keep."""
        stacks.adopt(context)
        for each in lent:
            connections[each.alias] = each
        try:
            with sessions.watched(lent, restores=False):
                self._perform(lent)
        except BaseException as error:
            self._error_in_thread = error
        for each in connections.all(initialized_only=True):
            del connections[each.alias]
            if each not in kept or revoking.is_revoked(each):
                with suppress(Error), revoking.closing_lock(each):
                    each.close()

    @waiting.blocking
    def _abandon(self, ended: Wakeup, lent: Sequence[BaseDatabaseWrapper]) -> None:
        """Give up on a thread that is still running after the timeout, and revoke its connections."""
        name = self.entry.name
        for each in lent:
            revoking.revoke(each)
        abandoned_attempts.add(name, ended)
        message = "step %r ran past its timeout, and its thread is abandoned (%d of this step are still running)"
        log.event(self.current.run, message, name, abandoned_attempts.still_running()[name], level=logging.WARNING)

    def _time_out(self) -> TimeoutError:
        """Mark the attempt as timed out, and return the error to raise."""
        self.overran = True
        return TimeoutError(f"The attempt took longer than the step's timeout of {self._options.timeout:g} s.")
