"""How a worker shows that it is there: its row in the list of workers, and its health file."""

import time
from collections.abc import Callable, Sequence
from math import inf
from pathlib import Path
from typing import Any

from django_durable import conf, hooks
from django_durable.definition import registry
from django_durable.log import logger
from django_durable.worker.capacity import Capacity
from django_durable.worker.registration import Registration

# How often, in seconds, the row is brought up to date, however many passes come and go.
_UPDATE_INTERVAL = 1.0
# It is written this often even if nothing has changed, so that a worker's death shows soon.
_IDLE_INTERVAL = 3.0


class HeartbeatJob:
    """Bookkeeping that a feature has every worker do now and then, between its commits. `tick()` does not do it."""

    def run(self, now: int) -> bool:
        """Do a short piece of the work, and return whether there is more."""
        raise NotImplementedError


class Presence:
    """Keeps the worker's row up to date. The writer calls it between commits. Times are on the monotonic clock."""

    def __init__(
        self, queues: Sequence[str], capacity: Capacity, running: Callable[[], list[Any]], stopping: Callable[[], bool]
    ) -> None:
        self._row = Registration(queues, capacity.concurrency)
        self._capacity = capacity
        self._running = running
        self._stopping = stopping
        self._heartbeat_interval = conf.get().lease.total_seconds() / 3
        self._written_state: object = None
        self._written_at = -inf
        self._jobs_at = 0.0
        self.due_at = 0.0

    def arrive(self) -> None:
        """Delete the rows of dead workers, and insert this worker's."""
        self._row.clear()
        self._row.beat([], stopping=False)

    def keep(self) -> None:
        """Write the row if the worker's state has changed or a heartbeat is due. Then run the heartbeat jobs if due."""
        now = time.monotonic()
        slots = self._capacity.step_slots_by_run()
        running = [{**each, "slots": slots[each["id"]]} for each in self._running()]
        stopping = self._stopping()
        self.due_at = now + min(_UPDATE_INTERVAL, self._heartbeat_interval)
        state = running, stopping, len(registry.workflows)
        write_by = self._written_at + min(self._heartbeat_interval, _IDLE_INTERVAL)
        if state == self._written_state and self.due_at < write_by:
            return
        moment = self._row.beat(running, stopping=stopping, slots_in_use=slots.total())
        self._written_state = state
        self._written_at = now
        if now >= self._jobs_at:
            has_more = [job.run(moment) for job in hooks.of(HeartbeatJob)]
            if any(has_more):
                self._written_state = None
            else:
                self._jobs_at = now + self._heartbeat_interval / 2

    def leave(self) -> None:
        self._row.clear()

    @property
    def is_kept(self) -> bool:
        """Whether the row was written as recently as it should have been."""
        return time.monotonic() < self._written_at + 1.5 * self._heartbeat_interval


class HealthFile:
    """The file of `--health-file`. A failure to touch it is logged once, until it works again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_logged_error = False

    def touch(self) -> None:
        try:
            self._path.touch()
        except OSError as error:
            if not self._has_logged_error:
                logger.error("The health file cannot be touched, so this worker will look unhealthy: %s", error)
            self._has_logged_error = True
        else:
            self._has_logged_error = False
