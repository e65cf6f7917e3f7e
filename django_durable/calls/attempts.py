"""One attempt of a step: the call, its transaction and its time limit."""

import contextvars
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from asgiref.sync import async_to_sync
from django.db import connections

from django_durable import db, instants, log
from django_durable.db import faults, run_sql
from django_durable.definition.steps import StepOptions
from django_durable.errors import FAILURES, ConfigError, first_line, message_of
from django_durable.payloads import Codec
from django_durable.replay.history import Entry
from django_durable.replay.journal import LeaseLost
from django_durable.replay.passes import Pass


@dataclass(frozen=True)
class StepInfo:
    run_id: str
    name: str
    attempt: int
    idempotency_key: str


_current: contextvars.ContextVar[StepInfo] = contextvars.ContextVar("django_durable.step")


def current_step() -> StepInfo:
    """The running step's run, attempt (from 1), and a key that is the same on every attempt."""
    info = _current.get(None)
    if info is None:
        raise ConfigError("current_step() was called outside a step. Call the function through ctx.step().")
    return info


class Attempt:
    def __init__(self, current: Pass, entry: Entry, options: StepOptions, codec: Codec, call: Callable[[], Any]):
        self._pass = current
        # A copy: an attempt that has overrun may still be writing to it when the next begins.
        self._entry = replace(entry, status="completed", wake_at=None, token=None)
        self._options = options
        self._codec = codec
        self._call = call
        self._started = time.monotonic()
        # Taken by whichever is first: the attempt with its result, or the time limit.
        self._verdict = threading.Lock()
        self._committed = False

    @property
    def took(self) -> int:
        return round((time.monotonic() - self._started) * instants.SECOND)

    def run(self) -> str | None:
        """Return the encoded result, which an atomic step has recorded already, or raise the step's error."""
        entry, run = self._entry, self._pass.run
        token = _current.set(StepInfo(run.run_id, entry.name, entry.attempts, run.derive(entry.position)))
        self._pass.in_step = True
        try:
            with self._pass.runner.around_attempt():
                # Another thread would have another connection, outside the test's transaction.
                if self._options.timeout is None or self._pass.runner.keeps_steps_here or db.in_transaction():
                    self._perform(self._pass.connections)
                else:
                    self._perform_in_thread()
        except FAILURES as error:
            if not self._committed:
                raise
            reason = first_line(message_of(error))
            log.event(run, "step %r: an on_commit callback raised: %s", entry.name, reason, level=logging.ERROR)
        finally:
            self._pass.in_step = False
            _current.reset(token)
        return entry.result

    def _perform(self, watched: list[Any]) -> None:
        with faults.contained(watched):
            if self._options.atomic:
                self._perform_atomically()
            else:
                self._produce()

    def _perform_atomically(self) -> None:
        with run_sql.long_transaction() as waited:
            if waited:
                self._pass.journal.confirm()
            db.connection().on_commit(self._note_commit)
            self._produce()
            # The fence comes last: taken first, it deadlocks with a view that saves a row and then cancels.
            try:
                self._pass.journal.record(self._entry, self.took)
            except LeaseLost:
                # If it was someone else who ended the lease, this error is fenced off in its turn.
                raise ConfigError(
                    "An atomic step cancelled its own run, and so was rolled back. Cancel in a step that is not atomic."
                ) from None

    def _note_commit(self) -> None:
        self._committed = True

    def _produce(self) -> None:
        value = self._call()
        if inspect.isawaitable(value):
            value = async_to_sync(_wait_for)(value)
        self._entry.result = self._codec.round_trip(value, f'The result of step "{self._entry.name}"')[0]
        limit = self._options.timeout
        if limit is not None and (self.took > limit * instants.SECOND or not self._verdict.acquire(False)):
            raise self._overrun()

    def _perform_in_thread(self) -> None:
        done: Future[None] = Future()

        def perform() -> None:
            try:
                self._perform(list(connections.all()))
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)
            finally:
                connections.close_all()

        thread = threading.Thread(target=contextvars.copy_context().run, args=[perform], daemon=True)
        thread.start()
        thread.join(self._options.timeout)
        if thread.is_alive() and self._verdict.acquire(False):
            raise self._overrun()
        done.result()

    def _overrun(self) -> TimeoutError:
        return TimeoutError(f"The attempt took longer than the step's timeout of {self._options.timeout:g} s.")


async def _wait_for(value: Awaitable[Any]) -> Any:
    return await value
