"""One attempt of a step: the call, its transaction and its time limit."""

import asyncio
import contextvars
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from asgiref.sync import _restore_context, async_to_sync
from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import db, instants, log
from django_durable.calls import overruns
from django_durable.db import locking, run_sql, sessions
from django_durable.definition.steps import StepOptions
from django_durable.errors import FAILURES, ConfigError, first_line, message_of
from django_durable.payloads import Codec
from django_durable.replay.history import Entry
from django_durable.replay.journal import LeaseLost
from django_durable.replay.passes import Pass
from django_durable.replay.runner import StepCall

# How long a coroutine has to unwind once it is cancelled, before its thread is given up.
_UNWINDING = 1.0


@dataclass(frozen=True)
class StepInfo:
    run_id: str
    name: str
    attempt: int
    idempotency_key: str


_current: contextvars.ContextVar["Attempt"] = contextvars.ContextVar("django_durable.step")


def current_step() -> StepInfo:
    """The running step's run, attempt (from 1), and a key that is the same on every attempt."""
    attempt = _current.get(None)
    if attempt is None:
        raise ConfigError("current_step() was called outside a step. Call the function through ctx.step().")
    return attempt.info


class Attempt:
    def __init__(
        self, current: Pass, entry: Entry, number: int, options: StepOptions, codec: Codec, call: StepCall
    ) -> None:
        self._pass = current
        # A copy: an attempt that has overrun may still be writing to it when the next begins.
        self._entry = Entry(entry.run_id, entry.position, entry.kind, entry.name, "completed", None, entry.error)
        self._entry.detail, self._entry.attempts = entry.detail, entry.attempts
        self._number = number
        self._options = options
        self._codec = codec
        self._call = call
        self._started = time.monotonic()
        # Taken by whichever is first: the attempt with its result, or the time limit.
        self._verdict = threading.Lock()
        self._committed = self._awaits = False
        self._error: BaseException | None = None
        self.overran = self.abandoned = False

    @property
    def took(self) -> int:
        return round((time.monotonic() - self._started) * instants.SECOND)

    @property
    def info(self) -> StepInfo:
        entry = self._entry
        return StepInfo(entry.run_id, entry.name, entry.attempts, self._pass.idempotency_key(entry, self._number))

    def run(self) -> str | None:
        """Return the encoded result, which an atomic step has recorded already, or raise the step's error."""
        current, entry, runner = self._pass, self._entry, self._pass.runner
        token = _current.set(self)
        current.in_step = True
        try:
            with runner.around_attempt(current.claim, self._call):
                # Another thread could not work in the caller's transaction.
                if self._options.timeout is None or runner.keeps_steps_here or db.in_transaction():
                    self._perform(current.connections)
                else:
                    self._perform_in_thread()
        except runner.interruptions:
            raise
        except FAILURES as error:
            if not self._committed:
                raise
            reason = first_line(message_of(error))
            log.event(current.run, "step %r: an on_commit callback raised: %s", entry.name, reason, level=logging.ERROR)
        finally:
            current.in_step = False
            _current.reset(token)
        return entry.result

    def _perform(self, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        sessions.contained(wrappers, self._perform_atomically if self._options.atomic else self._produce)

    def _perform_atomically(self) -> None:
        run, journal, outermost = self._pass.run, self._pass.journal, not db.in_transaction()
        if outermost and (run.crashes or run.setbacks):
            locking.evict_earlier_steps(run.run_id)
        with run_sql.long_transaction() as waited:
            if waited:
                journal.confirm()
            if outermost:
                locking.sign_for(run.run_id)
            db.connection().on_commit(self._note_commit)
            self._produce()
            # The fence comes last: taken first, it deadlocks with a view that saves a row and then cancels.
            if outermost:
                locking.brace()
            try:
                with sessions.for_engine(db.connection()):
                    journal.record_last(self._entry, self.took)
            except LeaseLost:
                # If it was someone else who ended the lease, this error is fenced off in its turn.
                raise ConfigError(
                    "An atomic step cancelled its own run, and so was rolled back. Cancel in a step that is not atomic."
                ) from None

    def _note_commit(self) -> None:
        self._committed = True

    def _produce(self) -> None:
        _, fn, args, kwargs = self._call
        value = fn(*args, **kwargs)
        if inspect.isawaitable(value):
            self._awaits = True
            value = async_to_sync(self._await)(value)
        self._entry.result = self._codec.round_trip(value, f'The result of step "{self._entry.name}"')[0]
        limit = self._options.timeout
        if limit is not None and (self.took > limit * instants.SECOND or not self._verdict.acquire(False)):
            raise self._overrun()

    async def _await(self, value: Awaitable[Any]) -> Any:
        limit = self._options.timeout
        try:
            async with asyncio.timeout(limit and limit - self.took / instants.SECOND) as deadline:
                return await value
        except TimeoutError:
            if deadline.expired():
                raise self._overrun() from None
            raise

    def _perform_in_thread(self) -> None:
        runner, context, running = self._pass.runner, contextvars.copy_context(), threading.Lock()
        lent = runner.connections_to_lend(self._pass.connections)
        for each in lent:
            each.inc_thread_sharing()
        running.acquire()
        runner.in_thread(partial(context.run, self._serve, context, lent), running.release)
        ended = False
        try:
            ended = running.acquire(timeout=self._options.timeout or -1)
            ended = ended or (self._awaits and running.acquire(timeout=_UNWINDING))
        finally:
            self.abandoned = not ended and self._verdict.acquire(False)
            if self.abandoned:
                self._abandon(running, lent)
        if self.abandoned:
            raise self._overrun()
        if not ended:
            running.acquire()
        for each in lent:
            each.dec_thread_sharing()
        _restore_context(context)
        if self._error:
            raise self._error

    def _serve(self, context: contextvars.Context, lent: Sequence[BaseDatabaseWrapper]) -> None:
        # asgiref shows a Local, such as Django's language, only in the thread that set it, unless it is told so.
        _restore_context(context)
        for each in lent:
            connections[each.alias] = each
        try:
            with sessions.watched(lent, restores=False):
                self._perform(lent)
        except BaseException as error:
            self._error = error
        for each in connections.all(initialized_only=True):
            del connections[each.alias]
            if each not in self._pass.connections or sessions.is_revoked(each):
                with suppress(Error):
                    each.close()

    def _abandon(self, running: "threading.Lock", lent: Sequence[BaseDatabaseWrapper]) -> None:
        name = self._entry.name
        for each in lent:
            sessions.revoke(each)
        self._pass.runner.after_losing_connections()
        overruns.add(name, running)
        message = "step %r ran past its timeout, and its thread is abandoned (%d of this step are still running)"
        log.event(self._pass.run, message, name, overruns.still_running()[name], level=logging.WARNING)

    def _overrun(self) -> TimeoutError:
        self.overran = True
        return TimeoutError(f"The attempt took longer than the step's timeout of {self._options.timeout:g} s.")
