"""How a worker shows that it is there: its row in the list of workers, and its health file."""

import time
from collections.abc import Callable, Sequence
from math import inf
from pathlib import Path
from typing import Any

from django_durable import conf, hooks
from django_durable.definition import registry
from django_durable.log import logger
from django_durable.worker.registration import Registration

# The row follows what the worker is running this closely, in seconds, however many passes come and go.
_FRESH = 1.0


class HeartbeatJob:
    """Bookkeeping that a feature has every worker do now and then, between its commits. `tick()` does not do it."""

    def run(self, now: int) -> bool:
        """Do a short piece of the work, and return whether there is more."""
        raise NotImplementedError


class Presence:
    """The writer keeps it, between commits. Times are on the monotonic clock."""

    def __init__(
        self, queues: Sequence[str], concurrency: int, running: Callable[[], list[Any]], stopping: Callable[[], bool]
    ) -> None:
        self._row = Registration(queues, concurrency)
        self._running = running
        self._stopping = stopping
        self._beat = conf.get().lease.total_seconds() / 3
        self._shown: object = None
        self._written_at = -inf
        self._jobs_at = self.due_at = 0.0

    def arrive(self) -> None:
        self._row.clear()
        self._row.beat([], stopping=False)

    def keep(self) -> None:
        now, running, stopping = time.monotonic(), self._running(), self._stopping()
        self.due_at = now + min(_FRESH, self._beat)
        state = running, stopping, len(registry.workflows)
        if state == self._shown and self.due_at < self._written_at + self._beat:
            return
        moment = self._row.beat(running, stopping=stopping)
        self._shown, self._written_at = state, now
        if now >= self._jobs_at:
            has_more = [job.run(moment) for job in hooks.of(HeartbeatJob)]
            if any(has_more):
                self._shown = None
            else:
                self._jobs_at = now + self._beat / 2

    def leave(self) -> None:
        self._row.clear()

    @property
    def is_kept(self) -> bool:
        """Whether the writer has committed as lately as it should have."""
        return time.monotonic() < self._written_at + 1.5 * self._beat


class HealthFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_complained = False

    def touch(self) -> None:
        try:
            self._path.touch()
        except OSError as error:
            if not self._has_complained:
                logger.error("The health file cannot be touched, so this worker will look unhealthy: %s", error)
            self._has_complained = True
        else:
            self._has_complained = False
