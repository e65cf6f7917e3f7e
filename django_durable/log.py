"""One readable line per event."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

logger = logging.getLogger("django_durable")


@dataclass
class _Held:
    # None once they are out, since a copy of the context may last longer.
    records: list[logging.LogRecord] | None


_held: ContextVar[_Held] = ContextVar("django_durable.held_lines")


@contextmanager
def held_back() -> Iterator[None]:
    """While the engine holds a lock in the database. A handler may be busy with another thread, which waits for it."""
    records: list[logging.LogRecord] = []
    token = _held.set(held := _Held(records))
    try:
        yield
    finally:
        _held.reset(token)
        held.records = None
        for record in records:
            logger.handle(record)


def _goes_now(record: logging.LogRecord) -> bool:
    if (held := _held.get(None)) is None or held.records is None:
        return True
    held.records.append(record)
    return False


logger.addFilter(_goes_now)


class About(Protocol):
    run_id: str
    workflow: str


def event(run: About, message: str, *args: object, level: int = logging.INFO) -> None:
    if logger.isEnabledFor(level):
        # The id goes through repr(), so that a newline in it cannot forge a line.
        logger.log(level, f"%s %r {message}", run.workflow, run.run_id, *args, extra={"run_id": run.run_id})


def failure(run: About, cause: BaseException, message: str, *args: object) -> None:
    """At ERROR, with the exception."""
    raised, sentry = (type(cause), cause, cause.__traceback__), sys.modules.get("sentry_sdk")
    # Version 1 has no new_scope(), and needs only the log record.
    sentry = sentry if hasattr(sentry, "new_scope") else None
    with sentry.new_scope() if sentry else nullcontext() as scope:
        if scope:
            scope.set_tag("workflow", run.workflow)
            scope.set_extra("run_id", run.run_id)
        logger.error(f"%s %r {message}", run.workflow, run.run_id, *args, exc_info=raised, extra={"run_id": run.run_id})
        # Since version 3, sentry-sdk makes no event of a log record unless it is told to. It drops this one if it has.
        if sentry:
            sentry.capture_exception(raised)
