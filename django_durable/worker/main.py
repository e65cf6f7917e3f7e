"""The worker. Its main thread handles process signals and monitors the other threads.

The claimer finds work, and `Placement` starts a pass for it on the workflow thread. Passes hand their steps and queries
to `Threads`, and their writes to the writer.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path
from queue import Empty, SimpleQueue

from django.db import Error, connections

from django_durable import conf, db, log
from django_durable.log import logger
from django_durable.waiting import Wakeup
from django_durable.worker.capacity import Capacity
from django_durable.worker.claimer import Claimer
from django_durable.worker.connection_pool import ConnectionPool
from django_durable.worker.connections import Outage
from django_durable.worker.dead_connections import DeadConnections
from django_durable.worker.max_time import MaxTime
from django_durable.worker.pass_steps import Services
from django_durable.worker.presence import HealthFile, Presence
from django_durable.worker.running_passes import RunningPasses
from django_durable.worker.threads import Threads
from django_durable.worker.watchdog import Watchdog
from django_durable.worker.worker_pass import Placement
from django_durable.worker.writer import Writer

# By default, this many async steps may be awaiting for each step slot.
_ASYNC_PER_SLOT = 64
# Seconds between two looks at the passes in flight.
_REVIEW_INTERVAL = 0.25
_LONGEST_ROUND = 3.0
# A poll may go unanswered for this many rounds, as when it waits for SQLite's write lock, before the worker is
# unhealthy.
_UNANSWERED_ROUNDS = 3


class WorkerProcess:
    """What `durable_worker` runs. It owns the worker's threads and its connection pool."""

    def __init__(
        self,
        *,
        concurrency: int,
        async_concurrency: int | None = None,
        queues: Sequence[str] = (),
        poll_interval: float,
        once: bool = False,
        health_file: Path | None = None,
        time_limit: MaxTime | None = None,
    ) -> None:
        self._time_limit = time_limit
        self._pool = ConnectionPool()
        outage = Outage(self._pool)
        default = 1 if concurrency == 1 else _ASYNC_PER_SLOT * concurrency
        self.capacity = Capacity(concurrency, async_concurrency or default)
        self._passes = RunningPasses(self.capacity, self._pool, self._on_room)
        self._presence = Presence(queues, self.capacity, self._passes.activities.running, lambda: self.stopping)
        self._writer = Writer(self._passes, outage, self._presence, self._has_stalled_since)
        self._threads = Threads()
        self._services = Services(
            self._pool, self.capacity, self._threads, self._passes, self._writer, self._was_told_to_stop
        )
        self._placement = Placement(self._services)
        self._watchdog = Watchdog(self._placement)
        self._claimer = Claimer(self._passes, self._placement.start, outage, queues, poll_interval, once)
        self._round = min(conf.get().lease.total_seconds() / 10, _LONGEST_ROUND)
        self._dead_connections = DeadConnections(self._pool, self._round)
        self._reviewed_at = time.monotonic()
        self._round_at = 0.0
        self._stalled_at = -inf
        self._health_file = health_file and HealthFile(health_file)
        self._touch_at = 0.0 if health_file else inf
        self._claiming = True
        # Holds a thread's fatal error, an event to set, or None to wake the main thread. Safe to use in a signal
        # handler.
        self._inbox: SimpleQueue[BaseException | Wakeup | None] = SimpleQueue()

    @property
    def stopping(self) -> bool:
        return self._services.stopping

    def register(self) -> None:
        """Add this worker to the list of workers.

        If the database cannot be written to yet, the writer does so later.
        """
        with suppress(Error):
            db.needs_tables(self._presence.arrive)()

    def stop(self) -> None:
        """Let the steps in flight finish, hand the runs back, and return from `run()`."""
        self._services.stopping = True
        self._inbox.put(None)

    def run(self) -> None:
        """Start the writer and the claimer, and block until the worker has stopped and its passes have ended."""
        connections.close_all()
        with self._pool.watching_other_threads():
            self._run()

    def _run(self) -> None:
        threads = [self._spawn("writer", self._writer.run), self._spawn("claimer", self._claim)]
        try:
            self._monitor(until=lambda: self.stopping)
            self._claimer.stop()
            self.capacity.refuse_all()
            if self._passes:
                logger.info("Worker is stopping once the steps in flight have finished (%d).", len(self._passes))
            self._passes.close_cache()
            self._monitor(until=lambda: not (self._claiming or self._passes))
        finally:
            self._passes.close_cache()
            self._claimer.stop()
            self._writer.stop()
        for thread in threads:
            thread.join(_LONGEST_ROUND)
        self._placement.close()
        self._threads.close()
        self._pool.drain()
        late = time.monotonic() - self._time_limit.ends_at if self._time_limit else 0
        if late > 0:
            logger.warning("Worker is %.1f s over --max-time, since it let its steps in flight finish.", late)

    def _stop_at(self) -> float:
        """Return when the time limit stops the worker, on the monotonic clock."""
        if self._time_limit is None or self.stopping:
            return inf
        return self._time_limit.stop_at(self._passes.activities.longest)

    def _spawn(self, name: str, work: Callable[[], None]) -> threading.Thread:
        """Start a thread whose uncaught error is raised in the main thread."""

        def run() -> None:
            try:
                with log.handled_in_background():
                    work()
            except BaseException as error:
                self._inbox.put(error)

        thread = threading.Thread(target=run, name=f"durable-{name}", daemon=True)
        thread.start()
        return thread

    def _claim(self) -> None:
        self._claimer.run()
        self._claiming = False
        self.stop()

    def _monitor(self, until: Callable[[], bool]) -> None:
        """Watch the passes and their connections, and touch the health file, until `until()` is true."""
        while not until():
            now = time.monotonic()
            if now >= self._stop_at():
                logger.info("Worker has nearly used up its --max-time.")
                self.stop()
            if now >= self._round_at:
                if self._round_at and now - self._round_at > self._round:
                    self._stalled_at = now
                self._round_at = now + self._round
                self._dead_connections.look()
                self._passes.activities.report_long_steps(now)
            if now >= self._reviewed_at + _REVIEW_INTERVAL:
                stuck = self._watchdog.look(min(now - self._reviewed_at, 2 * _REVIEW_INTERVAL), stopping=self.stopping)
                self._reviewed_at = now
                self._passes.review(now, stuck)
            if self._health_file and now >= self._touch_at:
                self._touch_at = now + min(self._round, 1)
                if self._is_healthy():
                    self._health_file.touch()
            with suppress(Empty):
                wake_at = min(self._round_at, self._touch_at, self._reviewed_at + _REVIEW_INTERVAL, self._stop_at())
                message = self._inbox.get(timeout=max(wake_at - now, 0))
                if isinstance(message, BaseException):
                    raise message
                if message:
                    message.set()

    def _has_stalled_since(self, moment: float) -> bool:
        """Return whether the main thread has been held up since then. It waits for no query, so the process was."""
        return self._stalled_at > moment or time.monotonic() - self._round_at > self._round

    def _is_healthy(self) -> bool:
        can_claim = self._claimer.is_answered(within=_UNANSWERED_ROUNDS * self._round) and not self.stopping
        return can_claim and self._writer.is_healthy

    # The rest is called by the passes.

    def _on_room(self, due_again_at: float) -> None:
        self._claimer.pass_ended(due_again_at)
        if self.stopping:
            self._inbox.put(None)

    def _was_told_to_stop(self) -> bool:
        # The main thread runs the handlers of pending signals before it answers.
        answered = Wakeup()
        self._inbox.put(answered)
        answered.wait(self._round)
        return self.stopping
