"""Runs a pass, and its attempts, inside the configured middleware.

One that fails on the way in blocks the run, since the code would go on without what it had to set. On the way out it
has no say: the work is done, so its error is logged, and the outcome stands.
"""

import contextvars
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import db, log
from django_durable.db import sessions
from django_durable.errors import FAILURES, ConfigError, first_line, message_of
from django_durable.middleware import Step
from django_durable.runs import captures
from django_durable.runs.captures import Layer
from django_durable.runs.leases import Snapshot
from django_durable.runs.run_model import Run

# It returns the exception that the middleware is to see, or raises it.
Wrapped = Callable[[], BaseException | None]
Wrappers = Sequence[BaseDatabaseWrapper]

_KNOWN = ("id", "workflow", "version", "parent_id")


class MiddlewareError(Exception):
    """The work was not begun."""

    def __init__(self, where: str, error: BaseException) -> None:
        super().__init__(f"{where} raised {_in_words(error)}")
        self.error = error


class MiddlewareStack:
    """The middleware of one pass."""

    def __init__(self, run: Snapshot, interruptions: tuple[type[BaseException], ...]) -> None:
        self._run = run
        self._interruptions = interruptions
        self._layers: Sequence[Layer] = ()
        self._captured: dict[str, Any] = {}

    def around_pass(self, wrappers: Wrappers, work: Wrapped, *, is_check: bool) -> None:
        run = self._run
        self._attempt("A middleware's capture() or import", wrappers, self._prepare)
        # Its other fields are read when they are first used.
        row = Run.from_db(db.alias(), _KNOWN, (run.run_id, run.workflow, run.version, run.parent_id))
        layers = [each for each in self._layers if each.middleware.wraps_checks or not is_check]
        # In a copy, so that what a middleware fails to undo does not reach the next run of a tick().
        contextvars.copy_context().run(self._nest, layers, "around_pass", row, wrappers, work)

    def around_step(self, step: Step, wrappers: Wrappers, work: Wrapped) -> None:
        self._nest(self._layers, "around_step", step, wrappers, work)

    def _prepare(self) -> None:
        self._layers, self._captured = captures.layers(), captures.read(self._run.captured)

    def _nest(
        self, layers: Sequence[Layer], hook: str, subject: object, wrappers: Wrappers, work: Wrapped
    ) -> BaseException | None:
        if not layers:
            return work()
        layer, entered = layers[0], list[AbstractContextManager[object]]()
        where = f"{layer.path}.{hook}()"

        def enter() -> None:
            depths = [len(each.atomic_blocks) for each in wrappers]
            manager = getattr(layer.middleware, hook)(subject, self._captured.get(layer.key))
            entered.append(_entered(manager, wrappers, depths))

        seen: BaseException | None = None
        try:
            self._attempt(where, wrappers, enter)
            seen = self._nest(layers[1:], hook, subject, wrappers, work)
        except BaseException as error:
            seen = error
            raise
        finally:
            try:
                for manager in entered:
                    self._attempt(where, wrappers, partial(_leave, manager, seen))
            except MiddlewareError as failure:
                log.failure(self._run, failure.error, "goes on, though on the way out %s", str(failure))
        return seen

    def _attempt(self, where: str, wrappers: Wrappers, call: Callable[[], None]) -> None:
        try:
            sessions.contained(wrappers, call)
        except self._interruptions:
            raise
        except FAILURES as error:
            raise MiddlewareError(where, error) from error


def _entered(manager: Any, wrappers: Wrappers, depths: list[int]) -> Any:
    if not isinstance(manager, AbstractContextManager):
        raise ConfigError(f"It returned a {type(manager).__name__}. Return a context manager, or use @contextmanager.")
    manager.__enter__()
    # Its commit would come on the way out, where a failure would undo work that is recorded as done.
    if [len(each.atomic_blocks) for each in wrappers] != depths:
        refusal = ConfigError("It holds a transaction open. Leave transactions to @step(atomic=True).")
        _leave(manager, refusal)
        raise refusal
    return manager


def _leave(manager: AbstractContextManager[object], seen: BaseException | None) -> None:
    """Whether it swallows the exception makes no difference."""
    if seen is None:
        manager.__exit__(None, None, None)
        return
    trace = seen.__traceback__
    try:
        manager.__exit__(type(seen), seen, trace)
    except BaseException as error:
        if error is not seen:
            raise
    finally:
        # Or the middleware's own frames would be reported as the step's.
        seen.with_traceback(trace)


def _in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(message_of(error))}"
