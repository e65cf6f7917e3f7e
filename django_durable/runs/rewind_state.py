"""What a run remembers of the rewinds and forced retries that have changed its history."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class RewindState(NamedTuple):
    """What `Run.rewind_state` holds."""

    # For each step that was kept and may still run, by path: the generation that its idempotency key derives from.
    generations: Mapping[str, str] = {}
    # The `seen` of the last outcome that was kept. The workflow is treated as not having gone past that outcome.
    last_seen: int | None = None
    # The bulk rewinds that have been applied, so that running one again skips this run.
    batches: Sequence[str] = ()
    # The generation that the history began with. Digests of arguments and ctx.random() go on deriving from it.
    origin: str | None = None

    @staticmethod
    def read(text: str | None) -> "RewindState":
        return RewindState(**json.loads(text)) if text else _NEVER_REWOUND


_NEVER_REWOUND = RewindState()
