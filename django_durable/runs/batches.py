"""Going through many runs a batch at a time."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

_BATCH = 500

# A place among runs in the order of their starts: when one was started, and its id.
Cursor = tuple[int, str]
START: Cursor = (-(2**62), "")


def batches(items: Sequence[T], size: int = _BATCH) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
