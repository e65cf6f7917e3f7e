"""One readable line per event."""

import logging

from django_durable.engine.claims import Claim

logger = logging.getLogger("django_durable")


def event(claim: Claim, message: str, *args: object, level: int = logging.INFO) -> None:
    if logger.isEnabledFor(level):
        # The id goes through repr(), so that a newline in it cannot forge a line.
        logger.log(level, f"%s %r {message}", claim.workflow, claim.run_id, *args, extra={"run_id": claim.run_id})
