"""What a run remembers of the rewinds and forced retries that have changed its history."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class RewindState(NamedTuple):
    """What `Run.rewind_state` holds."""

    # By path, for the steps that were kept and may yet run: the generation that their idempotency key comes from.
    generations: Mapping[str, str] = {}
    # The `seen` of the last outcome that was kept. The workflow is taken not to have been past it.
    last_seen: int | None = None
    # The bulk rewinds that have been applied, so that one which is run again passes the run by.
    batches: Sequence[str] = ()
    # The generation that the history began with. Digests of arguments and ctx.random() go on deriving from it.
    origin: str | None = None

    @staticmethod
    def read(text: str | None) -> "RewindState":
        return RewindState(**json.loads(text)) if text else _NEVER


_NEVER = RewindState()
