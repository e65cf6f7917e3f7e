"""ctx.random(): numbers that are the same on every replay, and take no checkpoint."""

import random
from collections.abc import Generator
from typing import Any, Self

from django_durable.engine.call_paths import Branch
from django_durable.engine.passes import Pass
from django_durable.names import digest


class ReplayedRandom(random.Random):
    def __await__(self) -> Generator[Any, None, Self]:
        """In an async workflow, `await ctx.random()` works too, as with `ctx.now()` and `ctx.uuid()`."""
        yield from ()
        return self


def generator_for(current: Pass, branch: Branch) -> ReplayedRandom:
    """Each call in each branch gets numbers of its own."""
    return ReplayedRandom(digest("random", current.origin, *branch.lineage, str(branch.count("random", ""))))
