"""One readable line per event."""

import logging
from typing import Protocol

logger = logging.getLogger("django_durable")


class About(Protocol):
    run_id: str
    workflow: str


def event(run: About, message: str, *args: object, level: int = logging.INFO) -> None:
    if logger.isEnabledFor(level):
        # The id goes through repr(), so that a newline in it cannot forge a line.
        logger.log(level, f"%s %r {message}", run.workflow, run.run_id, *args, extra={"run_id": run.run_id})
