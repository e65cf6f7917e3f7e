"""Runs a pass, and its attempts, inside the configured middleware.

A middleware that fails on entry blocks the run, because the code would otherwise run without what the middleware sets
up. If it fails on exit, the work is already done, so the error is logged and the outcome stands.
"""

import contextvars
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import db, log, tenancy
from django_durable.db import columns, sessions
from django_durable.errors import FAILURES, ConfigError, type_and_message
from django_durable.middleware import Step
from django_durable.runs import captures
from django_durable.runs.captures import Layer
from django_durable.runs.leases import Snapshot
from django_durable.runs.run_model import Run

# The work that middleware wraps. It returns or raises the exception that the middleware is to see.
Wrapped = Callable[[], BaseException | None]
Wrappers = Sequence[BaseDatabaseWrapper]

_LOADED_FIELDS = ("id", "tenant", "workflow", "version", "parent_id")


class MiddlewareError(Exception):
    """A middleware raised an error. If this reaches the caller, the wrapped work was not begun."""

    remedy = "Fix the middleware."

    def __init__(self, where: str, error: BaseException) -> None:
        super().__init__(f"{where} raised {type_and_message(error)}")
        self.error = error


class TenantError(MiddlewareError):
    """The run's tenant could not be activated."""

    remedy = "If the tenant has been deleted, cancel the run, or use `manage.py durable forget-tenant`."

    def __init__(self, tenant: str | None, error: BaseException) -> None:
        super().__init__(f"Activating tenant {tenant!r}", error)


class MiddlewareStack:
    """The middleware of one pass."""

    def __init__(self, run: Snapshot) -> None:
        self._run = run
        self._layers: Sequence[Layer] = ()
        self._captured: dict[str, Any] = {}

    def around_pass(self, wrappers: Wrappers, work: Wrapped, *, is_check: bool) -> None:
        """Call `work` inside each middleware's `around_pass`. With `is_check`, use only those with `wraps_checks`."""
        run = self._run
        self._call_middleware("A middleware's capture() or import", wrappers, self._prepare)
        # The run's other fields are deferred until they are first used.
        row = Run.from_db(
            db.alias(), _LOADED_FIELDS, (run.run_id, run.tenant, run.workflow, run.version, run.parent_id)
        )
        layers = [each for each in self._layers if each.middleware.wraps_checks or not is_check]
        # Use a copy of the context, so that whatever a middleware fails to undo does not reach the next run of a
        # tick().
        contextvars.copy_context().run(self._nest, layers, "around_pass", row, wrappers, work)

    def around_step(self, step: Step, wrappers: Wrappers, work: Wrapped) -> None:
        """Call `work` inside each middleware's `around_step`."""
        self._nest(self._layers, "around_step", step, wrappers, work)

    def _prepare(self) -> None:
        """Load the middleware, and the values that it captured for this run."""
        self._layers = captures.layers()
        self._captured = captures.read(columns.from_column(self._run.captured))

    def _nest(
        self, layers: Sequence[Layer], hook: str, subject: object, wrappers: Wrappers, work: Wrapped
    ) -> BaseException | None:
        """Run the other layers and `work` inside the first layer. Return the work's exception, if it has one."""
        if not layers:
            return work()
        layer = layers[0]
        entered: list[AbstractContextManager[object]] = []
        where = f"{layer.path}.{hook}()"

        def enter() -> None:
            depths = [len(each.atomic_blocks) for each in wrappers]
            manager = getattr(layer.middleware, hook)(subject, self._captured.get(layer.key))
            entered.append(_enter(manager, wrappers, depths))

        raised: BaseException | None = None
        try:
            self._call_middleware(where, wrappers, enter)
            raised = self._nest(layers[1:], hook, subject, wrappers, work)
        except BaseException as error:
            raised = error
            raise
        finally:
            try:
                for manager in entered:
                    self._call_middleware(where, wrappers, partial(_exit, manager, raised))
            except MiddlewareError as failure:
                log.failure(self._run, failure.error, "goes on, though on the way out %s", str(failure))
        return raised

    def _call_middleware(self, where: str, wrappers: Wrappers, call: Callable[[], None]) -> None:
        """Call a middleware's code, and wrap its failure in a MiddlewareError."""
        try:
            sessions.call_with_transaction_cleanup(wrappers, call, strict=self._run.has_format_3_rules)
        except FAILURES as error:
            raise MiddlewareError(where, error) from error


def as_tenant(run: Snapshot, wrappers: Wrappers, work: Callable[[], object]) -> None:
    """Call an attempt's `work` with the run's tenant current. A failure to activate it is like a middleware's."""
    try:
        manager = _enter(tenancy.activated(run.tenant), wrappers, [len(each.atomic_blocks) for each in wrappers])
    except FAILURES as error:
        raise TenantError(run.tenant, error) from error
    raised = None
    try:
        work()
    except BaseException as error:
        raised = error
        raise
    finally:
        try:
            _exit(manager, raised)
        except FAILURES as error:
            log.failure(run, error, "goes on, though its tenant could not be deactivated")


def _enter(manager: Any, wrappers: Wrappers, depths: list[int]) -> Any:
    """Enter and return a middleware's context manager. Raise ConfigError if it is none, or opens a transaction."""
    if not isinstance(manager, AbstractContextManager):
        raise ConfigError(f"It returned a {type(manager).__name__}. Return a context manager, or use @contextmanager.")
    manager.__enter__()
    # Such a transaction would commit on exit, where a failure would undo work that is recorded as done.
    if [len(each.atomic_blocks) for each in wrappers] != depths:
        refusal = ConfigError("It holds a transaction open. Leave transactions to @step(atomic=True).")
        _exit(manager, refusal)
        raise refusal
    return manager


def _exit(manager: AbstractContextManager[object], raised: BaseException | None) -> None:
    """Exit a middleware's context manager with the work's exception, which the middleware cannot swallow."""
    if raised is None:
        manager.__exit__(None, None, None)
        return
    trace = raised.__traceback__
    try:
        manager.__exit__(type(raised), raised, trace)
    except BaseException as error:
        if error is not raised:
            raise
    finally:
        # Restore the traceback, or the middleware's own frames would be reported as the step's.
        raised.with_traceback(trace)
