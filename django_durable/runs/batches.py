"""Helpers for processing many runs a batch at a time."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

_BATCH = 500

# A position in the list of runs ordered by start time: a run's start time and its id.
Cursor = tuple[int, str]
START: Cursor = (-(2**62), "")


def batches(items: Sequence[T], size: int = _BATCH) -> Iterator[Sequence[T]]:
    """Split `items` into consecutive slices of at most `size`."""
    return (items[start : start + size] for start in range(0, len(items), size))
