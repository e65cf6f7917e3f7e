"""Sorts a history for display, so that each branch's checkpoints are together, where the branch was created."""

from collections.abc import Iterable
from math import inf


def in_reading_order(checkpoints: Iterable[tuple[int, str | None, str]]) -> list[int]:
    """Return the checkpoints' positions in display order.

    `checkpoints` gives each one's position, path and kind, and must be sorted by position.
    """
    first_positions: dict[str, int] = {}
    sort_keys: dict[int, list[float]] = {}
    for position, path, kind in checkpoints:
        # Undo steps go last. They have no path, and their positions may be lower than the count of an earlier call.
        sort_keys[position] = [inf] if kind == "undo" else _sort_key(path or str(position), position, first_positions)
    return sorted(sort_keys, key=sort_keys.__getitem__)


def _sort_key(path: str, position: int, first_positions: dict[str, int]) -> list[float]:
    """Return the sort key of a call's path, and record in `first_positions` any branch that is new.

    The key has three numbers for each level of the path: the call's count, the branch's index if it is from a list, and
    the branch's first position, which orders the branches of a dict.
    """
    sort_key: list[float] = []
    branch = ""
    for part in path.split("."):
        count, is_keyed, key = part.partition(":")
        branch += f"{part}."
        if key.isdecimal() and len(key) < 10:
            sort_key += [int(count), int(key), first_positions.setdefault(branch, position)]
        else:
            sort_key += [int(count), inf, first_positions.setdefault(branch, position) if is_keyed else 0]
    return sort_key
