"""The worker: one thread that claims runs, commits their writes and keeps their leases, and a pool that runs them."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from django.db import Error, connections, reset_queries

from django_durable import conf, db, instants
from django_durable.db import faults, run_sql, wakeups
from django_durable.db.run_sql import FencedWrite, Row
from django_durable.engine import claims, log, outcomes, schedules, signals
from django_durable.engine.claims import Claim
from django_durable.engine.execution import hand_back, run_pass
from django_durable.engine.journal import Runner
from django_durable.engine.log import logger
from django_durable.errors import first_line, message_of
from django_durable.worker import batches
from django_durable.worker.batches import Write
from django_durable.worker.pool import Pool

# A pass that has waited this long for its run's row, which a user's transaction holds, gives up its slot.
_STALLED = 0.5
_LONGEST_BACKOFF = 5.0


class Worker(Runner):
    trust = 0.05

    def __init__(
        self, *, concurrency: int, queues: Sequence[str] = (), poll_interval: float, once: bool = False
    ) -> None:
        self._concurrency = concurrency
        self._queues = queues
        self._poll_interval = poll_interval
        self._once = once
        self._beat = conf.get().lease.total_seconds() / 3
        # Writes to make, passes that have ended, and None for "look for work". Safe to use in a signal handler.
        self._inbox: SimpleQueue[Write | Claim | None] = SimpleQueue()
        self._pool = Pool(self._run_pass, self._inbox.put)
        self._passes: set[Claim] = set()
        self._newest: dict[str, Claim] = {}
        # On the monotonic clock.
        self._look_at = self._beat_at = self._calm_until = self._retry_at = 0.0
        # On the database's clock.
        self._seen_until = 0
        self._schedules_at: int | None = 0
        self._may_claim = False
        self._route_after = 0
        self._failures = 0

    def stop(self) -> None:
        """Let the steps in flight finish, hand the runs back, and return from `run()`."""
        self.stopping = True
        self._wake()

    def run(self) -> None:
        deaf, announced = threading.Event(), False
        if conf.get().notify and not self._once:
            threading.Thread(target=wakeups.listen, args=[self._wake, deaf], name="durable-listen", daemon=True).start()
        try:
            while self._passes or not self.stopping:
                writes = self._receive()
                if self.stopping and self._passes and not announced:
                    logger.info("Worker is stopping once the steps in flight have finished (%d).", len(self._passes))
                    announced = True
                try:
                    self._turn(writes)
                except Error as error:
                    self._back_off(error)
            self._pool.close()
        finally:
            deaf.set()
            connections.close_all()

    # These three are called by the pool's threads.

    def submit(self, claim: Claim, write: FencedWrite, row: Row) -> bool:
        request = Write(claim, write, row)
        faults.return_to_pool()
        self._inbox.put(request)
        return request.wait()

    def keeps_trying(self, failures: int) -> bool:
        return not self.stopping or super().keeps_trying(failures)

    def _run_pass(self, claim: Claim) -> None:
        try:
            run_pass(claim, self)
        except BaseException as error:
            reason = f"{type(error).__name__}: {first_line(message_of(error))}"
            log.event(claim, "was cut short, and will be taken over: %s", reason, level=logging.ERROR)

    def _wake(self) -> None:
        self._inbox.put(None)

    def _receive(self) -> list[Write]:
        wake_at = self._beat_at if self.stopping else self._look_at
        if self._passes:
            wake_at = min(wake_at, self._beat_at)
        writes = []
        with suppress(Empty):
            message = self._inbox.get(timeout=max(max(wake_at, self._retry_at) - time.monotonic(), 0))
            while True:
                if isinstance(message, Write):
                    writes.append(message)
                elif message is None:
                    self._look_at = 0
                else:
                    self._forget(message)
                message = self._inbox.get_nowait()
        return writes

    def _forget(self, claim: Claim) -> None:
        self._passes.remove(claim)
        if self._newest.get(claim.run_id) is claim:
            del self._newest[claim.run_id]
        self._may_claim = True

    def _turn(self, writes: list[Write]) -> None:
        batches.commit(writes, self._newest)
        now = time.monotonic()
        if now < self._retry_at:
            return
        if self._failures:
            self._reconnect(now)
        # Before claiming, or a worker that was held up would take over its own runs.
        if now >= self._beat_at:
            if self._newest:
                run_sql.renew([claim.renewal() for claim in self._newest.values()], aware=True)
            self._beat_at = now + self._beat
            reset_queries()
        look = now >= self._look_at
        if self.stopping or not (look or self._may_claim):
            return
        self._may_claim = False
        saturated = self._claim(now)
        if look or not saturated:
            self._look_ahead()

    def _claim(self, now: float) -> bool:
        """Start as many passes as there is room for. Returns whether that used all the room."""
        room = self._concurrency - len(self._passes)
        if room <= 0:
            stalled = sum(now - (claim.stalled_since or now) > _STALLED for claim in self._passes)
            room += min(stalled, self._concurrency)
        if room <= 0:
            return True
        claimed = claims.claim_due(room, self._queues, take_over=now >= self._calm_until)
        admitted = self._without_extra_suspects(claimed)
        # The runs are ours by now. If this fails, each pass loads its own history.
        with suppress(Error):
            claims.prefetch(admitted)
        for claim in admitted:
            self._passes.add(claim)
            self._newest[claim.run_id] = claim
            self._pool.run(claim)
        self._may_claim = len(admitted) < len(claimed)
        return len(admitted) == room

    def _without_extra_suspects(self, claimed: list[Claim]) -> list[Claim]:
        """Runs that have been in two crashes go one at a time, so that only the culprit is in a third."""
        admitted: list[Claim] = []
        for claim in claimed:
            if claim.crashes >= 2 and any(other.crashes >= 2 for other in (*self._passes, *admitted)):
                hand_back(claim, outcomes.QUARANTINED)
            else:
                admitted.append(claim)
        return admitted

    def _look_ahead(self) -> None:
        """Route signals, fire schedules, and work out when there will next be something to do."""
        asked_at = time.monotonic()
        now, next_due, unrouted = run_sql.outlook(since=self._seen_until)[0]
        self._seen_until = now
        again = self._may_claim
        if unrouted is not None:
            woken, self._route_after = signals.route(self._route_after)
            again |= bool(woken or self._route_after)
        if self._schedules_at is not None and now >= self._schedules_at:
            schedules.fire(now)
            self._schedules_at = schedules.upcoming(now)
            again = True
        moments = [(moment - now) / instants.SECOND for moment in (next_due, self._schedules_at) if moment]
        pause = 0 if again else min([self._poll_interval, *moments])
        self._look_at = asked_at + pause
        if self._once and pause > 0 and not self._passes:
            self.stopping = True

    def _back_off(self, error: Error) -> None:
        if not self._failures:
            logger.error("The database failed; retrying until it is back: %s", first_line(message_of(error)))
        faults.recover(suspect_all=True)
        self._retry_at = time.monotonic() + min(0.05 * 2 ** min(self._failures, 10), _LONGEST_BACKOFF, self._beat)
        self._failures += 1
        self._look_at = self._beat_at = 0

    def _reconnect(self, now: float) -> None:
        run_sql.outlook(since=db.now())
        logger.warning("The database is back.")
        self._failures = 0
        # Other workers' leases ran out during the outage too. Give them time to renew.
        self._calm_until = now + 2 * min(self._beat, _LONGEST_BACKOFF)
