"""Writes this process's row in the list of workers."""

import os
import secrets
import socket
import time
from collections.abc import Sequence
from typing import Any

from django_durable import bounds, conf, instants
from django_durable.db.dialects import to_json
from django_durable.errors import printable
from django_durable.runs import claims
from django_durable.runs.run_model import FORMAT
from django_durable.worker import statements

# A worker counts as silent once its row is this old, or half a lease if that is less.
_LATE_AFTER = 8 * instants.SECOND


class Registration:
    """This process's row in `durable_workers`."""

    def __init__(self, queues: Sequence[str], concurrency: int) -> None:
        self._id = secrets.token_hex(16)
        self._began = time.monotonic()
        self._concurrency = concurrency
        self._constants = {
            "host": printable(socket.gethostname()),
            "pid": os.getpid(),
            "queues": to_json(list(queues)),
            "format": FORMAT,
            "concurrency": concurrency,
            "late_after": min(_LATE_AFTER, instants.span(conf.get().lease) // 2),
            "span": 2 * instants.span(conf.get().lease),
        }

    def beat(self, running: Sequence[Any], *, stopping: bool, slots_in_use: int = 0) -> int:
        """Insert or update the row, and return the time that was stored. `running` describes each pass in flight."""
        age = round((time.monotonic() - self._began) * instants.SECOND)
        rows = statements.beat(
            id=self._id,
            # Not a constant: the worker learns of a task only once it has met a run of that task.
            workflows=claims.known_versions(),
            busy=min(slots_in_use, self._concurrency),
            passes=len(running),
            running=to_json(running[: bounds.LISTED_PASSES]),
            stopping=stopping,
            age=age,
            **self._constants,
        )
        return int(rows[0][0])

    def clear(self) -> None:
        """Delete this worker's row, and the expired rows of dead workers."""
        statements.clear(id=self._id)
