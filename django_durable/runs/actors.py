"""Who is acting, by which way in and why. Each change that is audited reads it from here."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from django_durable import bounds, hooks
from django_durable.errors import ConfigError, printable
from django_durable.names import check_name

Via = Literal["admin", "http", "command", "code"]


@dataclass
class Actor:
    via: Via = "code"
    username: str = ""
    reason: str = ""
    # The entries that have been written for this actor, and that `describe` may yet add words to.
    entries: list[Any] = field(default_factory=list)


class AuditTrail:
    """Stores who did what."""

    def record(self, action: str, run_ids: Sequence[str]) -> list[int]:
        """Add an entry for each run, for the current actor, in the caller's transaction. Return the entries' ids."""
        raise NotImplementedError

    def copy(self, entry_id: int, run_ids: Sequence[str]) -> None:
        """Give each run a copy of an entry, in one statement."""
        raise NotImplementedError

    def kept_across_restart(self, run_id: str) -> AbstractContextManager[None]:
        """Keep a run's entries while the block replaces the run, in the caller's transaction."""
        raise NotImplementedError


_actor: ContextVar[Actor | None] = ContextVar("django_durable.actor", default=None)
_cancel_entry: ContextVar[int | None] = ContextVar("django_durable.cancel_entry", default=None)


def current() -> Actor:
    return _actor.get() or Actor()


@contextmanager
def acting(via: Via | None = None, by: Any = None, reason: str = "") -> Iterator[Actor]:
    """Set the actor for a block. What is not given stays as it is. `by` is a user, or a name."""
    outer = current()
    actor = Actor(via or outer.via, _name_of(by) or outer.username, _check_reason(reason) or outer.reason)
    if via is None:
        actor.entries = outer.entries
    token = _actor.set(actor)
    try:
        yield actor
    finally:
        _actor.reset(token)


def identify(user: Any) -> None:
    """Say who the actor of the enclosing `acting` block is."""
    current().username = _name_of(user)


def record(action: str, run_ids: Sequence[str]) -> list[int]:
    """Note in the audit trail that the current actor has done this to the runs. Return the entries' ids."""
    return hooks.only(AuditTrail).record(action, run_ids) if run_ids else []


@contextmanager
def cancelling_for(entry_id: int | None) -> Iterator[None]:
    """Name the entry of the cancel that a block carries out. None means that nobody asked for it."""
    token = _cancel_entry.set(entry_id)
    try:
        yield
    finally:
        _cancel_entry.reset(token)


def cancel_entry() -> int | None:
    """Return the entry that the enclosing `cancelling_for` block names."""
    return _cancel_entry.get()


def record_cancel_of_descendants(run_ids: Sequence[str]) -> None:
    """Give these runs the entry of the cancel that has reached them, if someone asked for it."""
    entry_id = cancel_entry()
    if entry_id is not None and run_ids:
        hooks.only(AuditTrail).copy(entry_id, run_ids)


def _name_of(by: Any) -> str:
    if hasattr(by, "get_username"):
        return printable(str(by.get_username() or ""))
    return "" if by in (None, "") else check_name(by, "name in by=")


def _check_reason(reason: object) -> str:
    if not isinstance(reason, str) or len(reason) > bounds.COMMENT_LENGTH:
        raise ConfigError(f"reason= must be text of at most {bounds.COMMENT_LENGTH:,} characters.")
    return printable(reason.strip())
