"""The worker. Its main thread handles process signals and monitors the other threads.

The claimer finds work and gives it to `RunningPasses`, which runs each pass in a thread. The writer commits the passes'
writes.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from math import inf
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import conf, db
from django_durable.engine.execution import run_pass
from django_durable.engine.runner import Runner, StepCall
from django_durable.log import logger
from django_durable.runs import run_sql
from django_durable.runs.leases import Claim, Lease, Snapshot
from django_durable.runs.run_sql import FencedWrite, Row
from django_durable.worker.claimer import Claimer
from django_durable.worker.connection_pool import ConnectionPool, PooledConnection, give_back, note_inherited
from django_durable.worker.connections import Outage
from django_durable.worker.dead_connections import DeadConnections
from django_durable.worker.presence import HealthFile, Presence
from django_durable.worker.running_passes import RunningPasses
from django_durable.worker.threads import Threads
from django_durable.worker.writer import Writer

# For this many seconds after a fenced write, the lease counts as held, and a step may start without checking it.
_TRUST = 0.05
_LONGEST_ROUND = 3.0
# A poll may go unanswered for this many rounds, as when it waits for SQLite's write lock, before the worker is
# unhealthy.
_UNANSWERED_ROUNDS = 3


class WorkerProcess(Runner):
    """The `Runner` behind `durable_worker`. It owns the worker's threads and its connection pool."""

    overlaps_steps = True
    caches_passes = True

    def __init__(
        self,
        *,
        concurrency: int,
        queues: Sequence[str] = (),
        poll_interval: float,
        once: bool = False,
        health_file: Path | None = None,
    ) -> None:
        self._pool = ConnectionPool()
        outage = Outage(self._pool)
        self._slots = RunningPasses(concurrency, self._pool, self._run_pass, self._pass_ended)
        self._presence = Presence(queues, concurrency, self._slots.activities.running, lambda: self.stopping)
        self._writer = Writer(self._slots, outage, self._presence, self._has_stalled_since)
        self._claimer = Claimer(self._slots, outage, queues, poll_interval, once)
        self._round = min(conf.get().lease.total_seconds() / 10, _LONGEST_ROUND)
        self._dead_connections = DeadConnections(self._pool, self._round)
        self._attempts = Threads("durable-attempt")
        self._round_at = 0.0
        self._stalled_at = -inf
        self._health_file = health_file and HealthFile(health_file)
        self._touch_at = 0.0 if health_file else inf
        self._claiming = True
        self._pooled = [alias for alias in connections if connections.settings[alias]["OPTIONS"].get("pool")]
        # Holds a thread's fatal error, an event to set, or None to wake the main thread. Safe to use in a signal
        # handler.
        self._inbox: SimpleQueue[BaseException | threading.Event | None] = SimpleQueue()

    def register(self) -> None:
        """Add this worker to the list of workers.

        If the database cannot be written to yet, the writer does so later.
        """
        with suppress(Error):
            db.needs_tables(self._presence.arrive)()

    def stop(self) -> None:
        """Let the steps in flight finish, hand the runs back, and return from `run()`."""
        self.stopping = True
        self._inbox.put(None)

    def run(self) -> None:
        """Start the writer and the claimer, and block until the worker has stopped and its passes have ended."""
        connections.close_all()
        threads = [self._spawn("writer", self._writer.run), self._spawn("claimer", self._claim)]
        try:
            self._monitor(until=lambda: self.stopping)
            self._claimer.stop()
            if self._slots:
                logger.info("Worker is stopping once the steps in flight have finished (%d).", len(self._slots))
            self._slots.keep_no_more()
            self._monitor(until=lambda: not (self._claiming or self._slots))
        finally:
            self._slots.keep_no_more()
            self._claimer.stop()
            self._writer.stop()
        for thread in threads:
            thread.join(_LONGEST_ROUND)
        self._slots.close()
        self._attempts.close()
        self._pool.drain()

    def _spawn(self, name: str, work: Callable[[], None]) -> threading.Thread:
        """Start a thread whose uncaught error is raised in the main thread."""

        def run() -> None:
            try:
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
        """Watch for dead connections and long steps, and touch the health file, until `until()` is true."""
        while not until():
            now = time.monotonic()
            if now >= self._round_at:
                if self._round_at and now - self._round_at > self._round:
                    self._stalled_at = now
                self._round_at = now + self._round
                self._dead_connections.look()
                self._slots.activities.report_long_steps(now)
            if self._health_file and now >= self._touch_at:
                self._touch_at = now + min(self._round, 1)
                if self._is_healthy():
                    self._health_file.touch()
            with suppress(Empty):
                message = self._inbox.get(timeout=min(self._round_at, self._touch_at) - now)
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

    # The rest is called by the passes' threads.

    def _run_pass(self, claim: Claim, wrappers: Sequence[PooledConnection]) -> int:
        return run_pass(claim, self, wrappers)

    def _pass_ended(self, due_again_at: float) -> None:
        self._claimer.pass_ended(due_again_at)
        if self.stopping:
            self._inbox.put(None)

    def around_workflow(self, wrappers: Sequence[Any]) -> AbstractContextManager[object]:
        return _GivingBack(wrappers)

    def around_attempt(self, claim: Claim, call: StepCall) -> AbstractContextManager[object]:
        return self._slots.activities.attempting(claim, call.name)

    def acquire_slot(self, claim: Claim) -> bool:
        return self._slots.acquire_slot(claim)

    def between_steps(self, claim: Claim, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        if all(each.connection is None for each in wrappers):
            self._slots.release_slot(claim)
        else:
            note_inherited(wrappers)

    def slots_for(self, claim: Claim, wanted: int, in_use: int, wake: Callable[[], object]) -> int:
        return self._slots.grant(claim, wanted, in_use, wake)

    def with_connections(self, work: Callable[[Sequence[BaseDatabaseWrapper]], object]) -> None:
        try:
            work(self._slots.connect())
        finally:
            give_back()

    def connections_to_lend(self, wrappers: Sequence[BaseDatabaseWrapper]) -> Sequence[BaseDatabaseWrapper]:
        return wrappers

    def after_losing_connections(self) -> None:
        give_back()
        self._slots.connect()

    def in_thread(self, work: Callable[[], object], then: Callable[[], object]) -> None:
        self._attempts.run(work, then)

    def cache_pass(self, claim: Claim, size: int, fits: Callable[[Snapshot], bool]) -> bool:
        return self._slots.cache_pass(claim, size, fits)

    def submit(self, lease: Lease, write: FencedWrite, rows: list[Row]) -> bool:
        # Django's pool is usually smaller than the number of passes, so no pass keeps a connection between its steps.
        for alias in self._pooled if write is not run_sql.lost else ():
            if not connections[alias].in_atomic_block:
                with suppress(Error):
                    connections[alias].close()
        return self._writer.submit(lease, write, rows)

    def vouches_for(self, lease: Lease) -> bool:
        if time.monotonic() - lease.confirmed_at < _TRUST:
            return True
        return self.submit(lease, run_sql.renew, [lease.renewal()]) and not lease.may_have_lapsed(lease.confirmed_at)

    def keeps_trying(self, seconds: float) -> bool:
        return not self.stopping or super().keeps_trying(seconds)

    def was_told_to_stop(self) -> bool:
        # The main thread runs the handlers of pending signals before it answers.
        answered = threading.Event()
        self._inbox.put(answered)
        answered.wait(self._round)
        return self.stopping


class _GivingBack(NamedTuple):
    """A context manager that returns the wrappers' connections to the pool on exit."""

    wrappers: Sequence[PooledConnection]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *raised: object) -> None:
        for each in self.wrappers:
            if each.connection is not None:
                each.give_back()
