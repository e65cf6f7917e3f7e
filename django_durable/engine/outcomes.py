"""How a pass can end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from django_durable import instants, limits
from django_durable.errors import first_line, message_of, printable
from django_durable.payloads import Encoded

if TYPE_CHECKING:
    from django_durable.definition.workflows import Workflow
    from django_durable.engine.claims import Claim


class WorkflowSuspended(BaseException):
    """Unwinds a pass. It is not an Exception, so that `except Exception` lets it through."""


@dataclass(frozen=True)
class Outcome:
    # The run's next status. None stores nothing.
    status: str | None
    note: str
    result: Encoded | None = None
    error: str = ""
    due_at: int | None = None
    due_in: int | None = None
    setbacks: int = 0
    failed_position: int | None = None
    restart: "tuple[Workflow[Any], Encoded] | None" = None
    after_commit: Callable[[], None] | None = None


HANDED_BACK = Outcome("pending", "handed back", due_in=0)
QUARANTINED = Outcome("pending", "waits its turn to be tried alone", due_in=instants.SECOND)
LEASE_LOST = Outcome(None, "was cancelled or taken over; this pass is discarded")
REPLAYED = Outcome(None, "replayed")
CANCELLED = Outcome("cancelled", "cancelled")


def suspended(note: str, due_at: int | None) -> Outcome:
    return Outcome("suspended", note if due_at is None else f"{note} until {instants.in_words(due_at)}", due_at=due_at)


def blocked(claim: "Claim", error: str, *, heals: bool = True, failed_position: int | None = None) -> Outcome:
    """One that `heals` is tried again, after a minute at first and an hour at most, in case the code was fixed."""
    delay = min(60 << min(claim.setbacks, 6), 3600) * instants.SECOND
    return Outcome(
        "blocked",
        f"blocked: {first_line(error)}",
        error=printable(error),
        due_in=delay if heals else None,
        setbacks=claim.setbacks + 1,
        failed_position=failed_position,
    )


def crashed_too_often(claim: "Claim") -> Outcome:
    error = (
        f"The process running this run died {limits.CRASHES} times in a row at the same point. "
        "Look for a step that exhausts memory, exits or raises a BaseException, fix it, then retry the run."
    )
    return blocked(claim, error, heals=False)


def dropped(claim: "Claim", fault: BaseException) -> Outcome:
    """The database's fault, and so nothing is held against the workflow. The first new try is at once."""
    delay = min((1 << min(claim.setbacks, 8)) - 1, 240) * instants.SECOND // 4
    note = f"will be taken again after a database fault: {first_line(message_of(fault))}"
    return Outcome("pending", note, due_in=delay, setbacks=claim.setbacks + 1)
