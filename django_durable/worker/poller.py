"""The worker: one thread that claims runs, commits their writes and keeps their leases, and a pool that runs them."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from django.db import Error, connections, reset_queries

from django_durable import conf, instants, log
from django_durable.calls.context import Context
from django_durable.db import claim_sql, faults, run_sql, wakeups
from django_durable.db.run_sql import FencedWrite, Row
from django_durable.errors import first_line, message_of
from django_durable.log import logger
from django_durable.replay import outcomes
from django_durable.replay.execution import run_pass
from django_durable.replay.runner import Runner
from django_durable.store import claims, endings, schedules, signals
from django_durable.store.claims import Claim, Lease
from django_durable.worker import batches
from django_durable.worker.batches import Write
from django_durable.worker.pool import Pool

# A pass that has waited this long for its run's row, which a user's transaction holds, gives up its slot.
_STALLED = 0.5
# For this long, a fenced write vouches for the lease, and a step may start without asking again.
_TRUST = 0.05
_LONGEST_BACKOFF = 5.0


class Worker(Runner):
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
        self._schedules_at: int | None = 0
        self._saturated = False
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

    # These are called by the pool's threads.

    def submit(self, lease: Lease, write: FencedWrite, row: Row) -> bool:
        request = Write(lease, write, row)
        faults.return_to_pool()
        self._inbox.put(request)
        return request.wait()

    def vouches_for(self, lease: Lease) -> bool:
        return time.monotonic() - lease.confirmed_at < _TRUST or self.submit(lease, run_sql.renew, lease.renewal())

    def keeps_trying(self, failures: int) -> bool:
        return not self.stopping or super().keeps_trying(failures)

    def _run_pass(self, claim: Claim) -> None:
        try:
            run_pass(claim, self, Context)
        except BaseException as error:
            reason = f"{type(error).__name__}: {first_line(message_of(error))}"
            log.event(claim.run, "was cut short, and will be taken over: %s", reason, level=logging.ERROR)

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
        if self._newest.get(claim.run.run_id) is claim:
            del self._newest[claim.run.run_id]
        self._look_at = 0 if self._saturated or self._once else min(self._look_at, claim.lease.due_again_at)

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
                claims.renew(claim.lease for claim in self._newest.values())
            self._beat_at = now + self._beat
            reset_queries()
        if now >= self._look_at and not self.stopping:
            self._look(now)

    def _look(self, now: float) -> None:
        """Claim what there is room for, route signals, fire schedules, and work out when to look again."""
        room = self._room(now)
        seen = claims.poll(room, self._queues, take_over=now >= self._calm_until)
        self._saturated = len(seen.claims) == room
        again = self._start(seen.claims) < len(seen.claims)
        if seen.has_unrouted:
            woken, self._route_after = signals.route(self._route_after)
            again |= bool(woken or self._route_after)
        if self._schedules_at is not None and seen.now >= self._schedules_at:
            schedules.fire(seen.now)
            self._schedules_at = schedules.upcoming(seen.now)
            again = True
        # With no room, a run that becomes due can wait for a pass to end.
        moments = (None if self._saturated else seen.next_due, self._schedules_at)
        pauses = [(moment - seen.now) / instants.SECOND for moment in moments if moment]
        self._look_at = 0 if again else now + min([self._poll_interval, *pauses])
        if self._once and not again and not self._passes:
            self.stopping = True

    def _room(self, now: float) -> int:
        room = self._concurrency - len(self._passes)
        if room <= 0:
            stalled = sum(now - (claim.lease.stalled_since or now) > _STALLED for claim in self._passes)
            room += min(stalled, self._concurrency)
        return max(room, 0)

    def _start(self, claimed: list[Claim]) -> int:
        admitted = self._without_extra_suspects(claimed)
        for claim in admitted:
            self._passes.add(claim)
            self._newest[claim.run.run_id] = claim
            self._pool.run(claim)
        return len(admitted)

    def _without_extra_suspects(self, claimed: list[Claim]) -> list[Claim]:
        """Runs that have been in two crashes go one at a time, so that only the culprit is in a third."""
        admitted: list[Claim] = []
        for claim in claimed:
            # The run's own earlier pass may have handed it back and not yet left.
            if claim.lease.crashes >= 2 and any(
                other.lease.crashes >= 2 and other.lease.run_id != claim.lease.run_id
                for other in (*self._passes, *admitted)
            ):
                endings.finish(claim, outcomes.QUARANTINED)
                log.event(claim.run, "%s", outcomes.QUARANTINED.note)
            else:
                admitted.append(claim)
        return admitted

    def _back_off(self, error: Error) -> None:
        if not self._failures:
            logger.error("The database failed; retrying until it is back: %s", first_line(message_of(error)))
        faults.recover(suspect_all=True)
        self._retry_at = time.monotonic() + min(0.05 * 2 ** min(self._failures, 10), _LONGEST_BACKOFF, self._beat)
        self._failures += 1
        self._look_at = self._beat_at = 0

    def _reconnect(self, now: float) -> None:
        claim_sql.outlook()
        logger.warning("The database is back.")
        self._failures = 0
        # Other workers' leases ran out during the outage too. Give them time to renew.
        self._calm_until = now + 2 * min(self._beat, _LONGEST_BACKOFF)
