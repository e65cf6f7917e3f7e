"""The thread that looks for work: it claims runs, routes signals, admits to limits and fires schedules."""

import selectors
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from queue import SimpleQueue

from django_durable import conf, instants, log
from django_durable.db import wakeups
from django_durable.engine import outcomes
from django_durable.runs import claims, endings, periodic_jobs
from django_durable.runs.leases import Claim
from django_durable.runs.periodic_jobs import WorkerState
from django_durable.worker import quarantine
from django_durable.worker.batch_window import ENOUGH, gather
from django_durable.worker.connections import Outage, WorkerConnection
from django_durable.worker.running_passes import RunningPasses

# A selector rounds its timeout up to this.
_GRAIN = 0.001


class Claimer:
    def __init__(
        self, slots: RunningPasses, outage: Outage, queues: Sequence[str], poll_interval: float, once: bool
    ) -> None:
        self._slots = slots
        self._outage = outage
        self._queues = queues
        self._poll_interval = poll_interval
        self._once = once
        self._connection = WorkerConnection(outage)
        self._listener: wakeups.Listener | None = None
        self._stopping = self._asleep = self._saturated = False
        # For each pass that has ended, when its run is due again.
        self._ended: SimpleQueue[float] = SimpleQueue()
        self._alarm, self._wakeup = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._alarm, selectors.EVENT_READ)
        # On the monotonic clock.
        self._look_at, self._burst_ends_at = 0.0, inf
        self._unanswered_since = -inf
        self._jobs = periodic_jobs.new_jobs()

    def pass_ended(self, due_again_at: float) -> None:
        """From any thread."""
        self._ended.put(due_again_at)
        if self._asleep:
            self._asleep = False
            with suppress(OSError):
                self._wakeup.send(b".")

    def stop(self) -> None:
        self._stopping = True
        self.pass_ended(0)

    def is_answered(self, within: float) -> bool:
        """From any thread. Whether its latest look for work succeeded, or has not yet taken that many seconds."""
        return not self._connection.failures and time.monotonic() < self._unanswered_since + within

    def run(self) -> None:
        """Until it is stopped or, with `once`, nothing is left to do."""
        with self._connection.installed(), self._selector, self._alarm, self._wakeup:
            while not self._stopping:
                if (pause := self._connection.retry_at - time.monotonic()) > 0:
                    self._stop_listening()
                    self._look_at = 0
                    self._sleep(pause)
                else:
                    with self._connection.use():
                        self._turn()
                self._note_endings()

    def _note_endings(self) -> None:
        if self._ended.empty():
            return
        if self._saturated or self._once:
            gather(lambda: min(len(self._slots), ENOUGH - self._ended.qsize()), self._slots.emptied.wait)
            self._look_at = 0
        while not self._ended.empty():
            self._look_at = min(self._look_at, self._ended.get())

    def _turn(self) -> None:
        now, heard = time.monotonic(), self._hear()
        if heard or now >= min(self._look_at, self._burst_ends_at):
            # A sender that has just notified keeps quiet for a moment, so what it does meanwhile needs one more look.
            if heard or now >= self._burst_ends_at:
                self._burst_ends_at = now + wakeups.BURST if heard and self._listener and self._listener.socket else inf
            self._unanswered_since = min(self._unanswered_since, now)
            self._look(now)
            self._unanswered_since = inf
        else:
            interval = self._listener.interval if self._listener else inf
            # On a fixed beat, which the worker's own activity does not push back. It need not be to the millisecond.
            to_beat = interval - now % interval + _GRAIN
            self._sleep(min(self._look_at - now, self._burst_ends_at - now, to_beat))

    def _hear(self) -> bool:
        if self._once or not conf.get().notify:
            return False
        if self._listener is None or self._listener.raw is not self._connection.wrapper.connection:
            self._stop_listening()
            self._listener = wakeups.Listener(self._connection.wrapper)
            if self._listener.socket is not None:
                self._selector.register(self._listener.socket, selectors.EVENT_READ)
            return True
        return self._listener.has_heard()

    def _stop_listening(self) -> None:
        if self._listener and self._listener.socket is not None:
            self._selector.unregister(self._listener.socket)
        self._listener = None

    def _sleep(self, seconds: float) -> None:
        self._asleep = True
        if self._ended.empty():
            if seconds < _GRAIN:
                time.sleep(max(seconds, 0))
            elif any(key.fileobj is self._alarm for key, _ in self._selector.select(seconds - _GRAIN)):
                self._alarm.recv(4096)
        self._asleep = False

    def _look(self, now: float) -> None:
        """Do what there is to do, and work out when to look again."""
        room, was_idle = self._slots.room(now), not self._slots
        # A worker that was held up must renew its own leases, and not take them over.
        late = now - conf.get().lease.total_seconds() / 2
        spared = [lease.run_id for lease in self._slots.leases() if lease.renewed_at < late]
        with self._outage.turn:
            seen = claims.poll(
                room,
                self._queues,
                take_over=self._outage.is_over,
                spared=spared,
                jobs=self._jobs,
                unflushed=True,
            )
        self._connection.has_written()
        self._saturated = len(seen.claims) == room
        self._slots.awaited = seen.top_priority if self._saturated else None
        again = not self._start(seen.claims)
        # With no room, a run that becomes due can wait for a pass to end.
        moments = [None if self._saturated else seen.next_due]
        for job, next_time in zip(self._jobs, seen.job_times, strict=True):
            state = WorkerState(self._outage.turn, may_take_over=self._outage.is_over)
            moment = job.run_in_worker(seen.now, next_time, state)
            again |= moment == seen.now
            moments.append(moment)
        pauses = [(moment - seen.now) / instants.SECOND for moment in moments if moment]
        self._look_at = 0 if again else now + min([self._poll_interval, *pauses])
        if self._once and was_idle and not (again or seen.claims):
            self._stopping = True

    def _start(self, claimed: list[Claim]) -> bool:
        """False if any had to be handed back."""
        refused = []
        for claim in claimed:
            if quarantine.admits(claim.lease, self._slots.leases, self._slots.concurrency):
                self._slots.start(claim)
            else:
                refused.append(claim)
        for claim in refused:
            endings.finish(claim, outcomes.QUARANTINED)
            log.event(claim.run, "%s", outcomes.QUARANTINED.note)
        return not refused
