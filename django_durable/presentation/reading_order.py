"""The order in which a history is read: each branch's checkpoints together, where the branch was made."""

from collections.abc import Iterable
from math import inf


def in_reading_order(checkpoints: Iterable[tuple[int, str | None, str]]) -> list[int]:
    """Positions, given each checkpoint's position, path and kind in the order of their positions."""
    began: dict[str, int] = {}
    places: dict[int, list[float]] = {}
    for position, path, kind in checkpoints:
        # An undo step has no path, and its position may be lower than the count of a call that came before it.
        places[position] = [inf] if kind == "undo" else _place(path or str(position), position, began)
    return sorted(places, key=places.__getitem__)


def _place(path: str, position: int, began: dict[str, int]) -> list[float]:
    """At each depth: the call's count, then a list's index, or else where a dict's branch began."""
    place: list[float] = []
    branch = ""
    for part in path.split("."):
        count, is_keyed, key = part.partition(":")
        branch += f"{part}."
        if key.isdecimal() and len(key) < 10:
            place += [int(count), int(key), began.setdefault(branch, position)]
        else:
            place += [int(count), inf, began.setdefault(branch, position) if is_keyed else 0]
    return place
