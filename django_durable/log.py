"""The package's logger, and helpers that log one readable line for each event in a run."""

import logging
import sys
import threading
from asyncio import _get_running_loop
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from django_durable import redaction, waiting
from django_durable.background import Background

logger = logging.getLogger("django_durable")
_PRINTING_HANDLERS = (logging.NullHandler, logging.StreamHandler, logging.FileHandler)
_SECONDS_FOR_LAST_RECORDS = 2.0


class OwnHandler(logging.Handler):
    """The handler that a worker adds if the project has none."""

    def print_info(self, message: str) -> None:
        """Print a line at INFO without making a record, which would be a sixth of the cost of a quick run."""
        raise NotImplementedError


@dataclass
class _Buffer:
    """The log records that `held_back()` has delayed."""

    # None once the records have been emitted, because a copy of the context may outlive the block.
    records: list[logging.LogRecord] | None


_buffer: ContextVar[_Buffer] = ContextVar("django_durable.held_lines")


@contextmanager
def held_back() -> Iterator[None]:
    """Delay this package's log records until the block ends. Use it while holding a database lock.

    Logging there could deadlock: a handler may be busy with another thread that is waiting for the same lock.
    """
    records: list[logging.LogRecord] = []
    buffer = _Buffer(records)
    token = _buffer.set(buffer)
    try:
        yield
    finally:
        _buffer.reset(token)
        buffer.records = None
        for record in records:
            logger.handle(record)


def _emit_or_buffer(record: logging.LogRecord) -> bool:
    """Filter a log record: inside `held_back()`, buffer it and return False."""
    buffer = _buffer.get(None)
    if buffer is None or buffer.records is None:
        return True
    buffer.records.append(record)
    return False


def _handle_where_it_may_block(record: logging.LogRecord) -> bool:
    """Filter a log record: on the workflow thread, have it handled in another thread unless it is only printed."""
    if not waiting.is_on_shared_thread() or _get_running_loop() or vars(record).get("durable_may_not_wait"):
        return True
    source = logging.getLogger(record.name)
    if _only_prints(source):
        return True
    waiting.call_blocking(source.handle, record)
    return False


# For each thread that is inside `handled_in_background()`, by its id.
_backgrounds: dict[int, Background] = {}


@contextmanager
def handled_in_background() -> Iterator[None]:
    """Have this thread's log records handled in another thread, unless they are only printed.

    A site's handler may hang or raise, as one that queries does when the database fails. This thread then goes on.
    """
    background = _backgrounds[threading.get_ident()] = Background("durable-log")
    try:
        yield
    finally:
        del _backgrounds[threading.get_ident()]
        background.close(_SECONDS_FOR_LAST_RECORDS)


def _hand_over(logging_call: Callable[[], object]) -> bool:
    """Inside `handled_in_background()`, have the call made in the other thread. Return whether it will be."""
    background = _backgrounds.get(threading.get_ident())
    if background is None or _only_prints(logger):
        return False
    background.add(logging_call)
    return True


def _emit_or_hand_over(record: logging.LogRecord) -> bool:
    """Filter a log record: return False if another thread will handle it."""
    return not _hand_over(partial(logger.handle, record))


def _only_prints(source: logging.Logger | None) -> bool:
    """Return whether all the handlers of this logger's records are of a kind that runs no code of the project's."""
    while source:
        for each in source.handlers:
            if each.filters or not (type(each) in _PRINTING_HANDLERS or isinstance(each, OwnHandler)):
                return False
        source = source.parent if source.propagate else None
    return True


logger.addFilter(_handle_where_it_may_block)
logging.getLogger("django_durable.workflow").addFilter(_handle_where_it_may_block)
logger.addFilter(_emit_or_buffer)
logger.addFilter(_emit_or_hand_over)
# Only these lines quote errors.
logger.addFilter(redaction.RedactingFilter(logging.WARNING))
logging.getLogger("django_durable.workflow").addFilter(redaction.RedactingFilter())


class About(Protocol):
    """Any object that identifies the run which a log line is about."""

    run_id: str
    workflow: str


def event(run: About, message: str, *args: object, level: int = logging.INFO, may_wait: bool = True) -> None:
    """Log a message, prefixed with the run's workflow and id. A finalizer passes `may_wait=False`."""
    if not logger.isEnabledFor(level):
        return
    # The id goes through repr(), so that a newline in it cannot forge a line.
    handler = logger.handlers[0] if len(logger.handlers) == 1 else None
    if level == logging.INFO and isinstance(handler, OwnHandler) and not (logging.root.handlers or _sentry()):
        handler.print_info(f"%s %r {message}" % (run.workflow, run.run_id, *args))
    else:
        extra = {"run_id": run.run_id} if may_wait else {"run_id": run.run_id, "durable_may_not_wait": True}
        logger.log(level, f"%s %r {message}", run.workflow, run.run_id, *args, extra=extra)


@waiting.blocking
def failure(run: About, cause: BaseException, message: str, *args: object) -> None:
    """Log a message about the run at ERROR with the exception, and report the exception to Sentry if it is loaded."""
    # The record has to be handled within the scope below, so the whole call is handed over.
    if _hand_over(partial(failure, run, cause, message, *args)):
        return
    raised = (type(cause), cause, cause.__traceback__)
    sentry = _sentry()
    with sentry.new_scope() if sentry else nullcontext() as scope:
        if scope:
            scope.set_tag("workflow", run.workflow)
            scope.set_extra("run_id", run.run_id)
            scope.add_event_processor(_redact_event)
        logger.error(f"%s %r {message}", run.workflow, run.run_id, *args, exc_info=raised, extra={"run_id": run.run_id})
        # Since version 3, sentry-sdk does not turn log records into events unless it is configured to. If the record
        # did become an event, sentry-sdk drops this one as a duplicate.
        if sentry:
            sentry.capture_exception(raised)


def own_sentry_scope() -> AbstractContextManager[object]:
    """Return a context manager that keeps what its block tells Sentry, such as a user, from any other run's events.

    A copy of the context would not do that, because Sentry changes its scopes in place.
    """
    sentry = _sentry()
    return sentry.isolation_scope() if sentry else nullcontext()


def _sentry() -> Any:
    """Return sentry-sdk if the project has imported it. Version 1 has no scopes, and needs only the log record."""
    sentry = sys.modules.get("sentry_sdk")
    return sentry if hasattr(sentry, "new_scope") else None


def _redact_event(event: dict[str, Any], hint: object) -> dict[str, Any]:
    """Mask secrets in the messages and the local variables of a Sentry event's exceptions."""
    for exception in event.get("exception", {}).get("values", ()):
        if exception.get("value"):
            exception["value"] = redaction.for_log(exception["value"])
        for frame in exception.get("stacktrace", {}).get("frames", ()):
            variables = frame.get("vars", {})
            variables.update({name: redaction.for_log(each) for name, each in variables.items() if type(each) is str})
    return event
