"""ctx.random(): numbers that are the same on every replay, and take no checkpoint."""

import random
from collections.abc import Generator
from typing import Any, Self

from django_durable.engine.call_paths import Branch
from django_durable.engine.passes import Pass
from django_durable.names import digest


class ReplayedRandom(random.Random):
    """The generator that `ctx.random()` returns."""

    def __await__(self) -> Generator[Any, None, Self]:
        """Let an async workflow write `await ctx.random()`, as it does with `ctx.now()` and `ctx.uuid()`."""
        yield from ()
        return self


def generator_for(current: Pass, branch: Branch) -> ReplayedRandom:
    """Return a generator whose seed is the same on every replay, and differs for each call in each branch."""
    return ReplayedRandom(digest("random", current.origin, *branch.lineage, str(branch.count("random", ""))))
