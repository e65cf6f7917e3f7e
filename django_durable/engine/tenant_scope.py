"""Makes a run's tenant current around the site's code that a pass calls."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

from django_durable import tenancy, waiting
from django_durable.engine import failures, guard
from django_durable.engine.middleware_stack import TenantError
from django_durable.engine.passes import Pass
from django_durable.errors import FAILURES

T = TypeVar("T")


def call(current: Pass, fn: Callable[[], T]) -> T:
    """Call `fn` as the run's tenant, in a thread that may block. For a run with no tenant it is a plain call."""
    return fn() if current.run.tenant is None else _call_as_tenant(current, fn)


def call_if_new(current: Pass, fn: Callable[[], T]) -> T | None:
    """Do the same as `call` for the result that the next checkpoint will record. If that exists, return None."""
    return None if current.replay_only or current.peek() else call(current, fn)


@waiting.blocking
def _call_as_tenant(current: Pass, fn: Callable[[], T]) -> T:
    with guard.lifted(), entered(current):
        return fn()


@contextmanager
def entered(
    current: Pass, activate: Callable[[str | None], AbstractContextManager[None]] = tenancy.activated_if_any
) -> Iterator[None]:
    """Make the run's tenant current for a block, if it has one. Block the run if that fails."""
    tenant = current.run.tenant
    with ExitStack() as stack:
        try:
            stack.enter_context(activate(tenant))
        except FAILURES as error:
            current.stop(failures.refused(current, TenantError(tenant, error)))
        yield


@contextmanager
def around_pass(current: Pass) -> Iterator[None]:
    """Hide the tenant of whoever called `tick()` from the pass, and activate its own if its code may make queries."""
    with tenancy.within(None), ExitStack() as stack:
        if not waiting.is_on_shared_thread():
            try:
                stack.enter_context(tenancy.activated(None))
            except FAILURES:
                stack.enter_context(entered(current, tenancy.activated))
        # Branches take turns in one thread. If each had its own activation, the first to leave would end the others'.
        if current.run.tenant is not None and current.workflow.code.mentions("unguarded"):
            stack.enter_context(entered(current))
        yield


@contextmanager
def unguarded(current: Pass) -> Iterator[None]:
    """Implement `ctx.unguarded()`, whose queries are the tenant's too."""
    if current.forbids_io:
        yield
        return
    with guard.lifted(), entered(current):
        yield
