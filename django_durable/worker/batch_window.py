"""Passes that shared a commit come back at about the same time. Waiting for them all lets them share the next."""

from collections.abc import Callable

# It goes on for as long as each pause brings another, up to a few milliseconds in all.
_PAUSE = 0.0005
_PAUSES = 10
# Past this many in a batch, it is better that the others work while the database does.
ENOUGH = 32


def gather(missing: Callable[[], int], pause: Callable[[float], object]) -> None:
    """`pause` must return early when the last one that is missing comes."""
    before = None
    for _ in range(_PAUSES):
        if (now := missing()) <= 0 or now == before:
            return
        before = now
        pause(_PAUSE)
