"""Marks an error with the checkpoint that raised it, so that a failed run can record which checkpoint to reopen."""

from math import inf
from typing import NamedTuple

from django_durable.engine.history import Entry

_ATTRIBUTE = "_durable_source"


class _Source(NamedTuple):
    # Among branches, the order in which the workflow was given the checkpoint's outcome.
    seen: float
    position: int


def mark(error: BaseException, entry: Entry) -> None:
    """Note on the error that it is this checkpoint's outcome."""
    vars(error)[_ATTRIBUTE] = _Source(entry.seen or inf, entry.position)


def position_in_chain(error: BaseException) -> int | None:
    """Return the position of the checkpoint behind an error, through its causes and the errors that it replaced.

    If several checkpoints failed one after another, the last counts. Within an exception group, the first counts.
    """
    level = [error]
    visited: set[int] = set()
    while level:
        sources = [vars(each)[_ATTRIBUTE] for each in level if _ATTRIBUTE in vars(each)]
        if sources:
            return int(min(sources).position)
        visited.update(map(id, level))
        level = [earlier for each in level for earlier in _earlier_errors(each) if id(earlier) not in visited]
    return None


def _earlier_errors(error: BaseException) -> list[BaseException]:
    """Return the errors that a traceback shows with this one."""
    earlier = list(error.exceptions) if isinstance(error, BaseExceptionGroup) else []
    if error.__cause__ is not None:
        earlier.append(error.__cause__)
    elif error.__context__ is not None and not error.__suppress_context__:
        earlier.append(error.__context__)
    return earlier
