"""How a pass can end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django_durable import instants, limits
from django_durable.errors import first_line, message_of, printable
from django_durable.store.claims import Snapshot
from django_durable.store.endings import NextState


class WorkflowSuspended(BaseException):
    """Unwinds a pass. It is not an Exception, so that `except Exception` lets it through."""


@dataclass(frozen=True)
class Outcome(NextState):
    # For the log.
    note: str
    after_commit: Callable[[], None] | None = None


HANDED_BACK = Outcome("handed back", status="pending", due_in=0)
QUARANTINED = Outcome("waits its turn to be tried alone", status="pending", due_in=instants.SECOND)
LEASE_LOST = Outcome("was cancelled or taken over; this pass is discarded", status=None)
REPLAYED = Outcome("replayed", status=None)
CANCELLED = Outcome("cancelled", status="cancelled")


def suspended(note: str, due_at: int | None) -> Outcome:
    until = "" if due_at is None else f" until {instants.in_words(due_at)}"
    return Outcome(note + until, status="suspended", due_at=due_at)


def fanned_out(progress: dict[str, Any]) -> Outcome:
    return suspended(f"waits for its children, {progress['done']} of {progress['total']} done", None)


def blocked(run: Snapshot, error: str, *, heals: bool = True, failed_position: int | None = None) -> Outcome:
    """One that `heals` is tried again, after a minute at first and an hour at most, in case the code was fixed."""
    delay = min(60 << min(run.setbacks, 6), 3600) * instants.SECOND
    return Outcome(
        f"blocked: {first_line(error)}",
        status="blocked",
        error=printable(error),
        due_in=delay if heals else None,
        setbacks=run.setbacks + 1,
        failed_position=failed_position,
    )


def crashed_too_often(run: Snapshot) -> Outcome:
    error = (
        f"The process running this run died {limits.CRASHES} times in a row at the same point. "
        "Look for a step that exhausts memory, exits or raises a BaseException, fix it, then retry the run."
    )
    return blocked(run, error, heals=False)


def dropped(run: Snapshot, fault: BaseException) -> Outcome:
    """The database's fault, and so nothing is held against the workflow. The first new try is at once."""
    delay = min((1 << min(run.setbacks, 8)) - 1, 240) * instants.SECOND // 4
    note = f"will be taken again after a database fault: {first_line(message_of(fault))}"
    return Outcome(note, status="pending", due_in=delay, setbacks=run.setbacks + 1)
