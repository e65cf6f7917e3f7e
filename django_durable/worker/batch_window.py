"""A short wait that lets more passes join a batch.

Passes that shared a commit come back at about the same time, so waiting for them all lets them share the next one.
"""

from collections.abc import Callable

# The window stays open for as long as each pause brings another pass, up to a few milliseconds in all.
_PAUSE = 0.0005
_PAUSES = 10
# Stop waiting at this many passes, so that the others can work while the database commits.
ENOUGH = 32


def gather(missing: Callable[[], int], pause: Callable[[float], object]) -> None:
    """Wait briefly until `missing()` reaches zero or stops changing.

    `pause` must return early when the last missing pass arrives.
    """
    before = None
    for _ in range(_PAUSES):
        count = missing()
        if count <= 0 or count == before:
            return
        before = count
        pause(_PAUSE)
