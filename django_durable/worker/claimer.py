"""The thread that looks for work: it claims runs, and runs the periodic jobs, such as routing signals."""

import selectors
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from queue import SimpleQueue

from django_durable import conf, instants, log
from django_durable.db import wakeups
from django_durable.db.encryption import UnreadableValueError
from django_durable.engine import outcomes
from django_durable.log import logger
from django_durable.runs import claims, clock_jumps, endings, periodic_jobs
from django_durable.runs.leases import Claim
from django_durable.runs.periodic_jobs import WorkerState
from django_durable.worker import quarantine
from django_durable.worker.batch_window import ENOUGH, gather
from django_durable.worker.clock_watch import ClockWatch
from django_durable.worker.connections import Outage, WorkerConnection
from django_durable.worker.running_passes import RunningPasses

# A selector rounds its timeout up to this.
_SELECT_RESOLUTION = 0.001
# How often the claimer looks for room while runs are due.
_SATURATED_POLL = instants.SECOND // 4


class Claimer:
    """Polls for due runs, starts a pass for each, and runs the periodic jobs."""

    def __init__(
        self,
        passes: RunningPasses,
        start: Callable[[Claim], None],
        outage: Outage,
        queues: Sequence[str],
        poll_interval: float,
        once: bool,
    ) -> None:
        self._start_pass = start
        self._passes = passes
        self._outage = outage
        self._queues = queues
        self._poll_interval = poll_interval
        self._once = once
        self._connection = WorkerConnection(outage)
        self._listener: wakeups.Listener | None = None
        self._stopping = False
        self._asleep = False
        self._saturated = False
        # For each pass that has ended, when its run is due again.
        self._ended: SimpleQueue[float] = SimpleQueue()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ)
        # On the monotonic clock.
        self._poll_at = 0.0
        self._burst_ends_at = inf
        self._unanswered_since = -inf
        self._jobs = periodic_jobs.new_jobs()
        self._clock = ClockWatch()
        self._has_checked_clock = False
        # The latest time that the clock showed before it was set back, until the recovery from that is committed.
        self._set_back_from: int | None = None

    def pass_ended(self, due_again_at: float) -> None:
        """Tell the claimer that a pass has ended, and when its run is due again. Safe from any thread."""
        self._ended.put(due_again_at)
        if self._asleep:
            self._asleep = False
            with suppress(OSError):
                self._wakeup_writer.send(b".")

    def stop(self) -> None:
        self._stopping = True
        self.pass_ended(0)

    def is_answered(self, within: float) -> bool:
        """Return whether the latest poll succeeded, or began less than `within` seconds ago. Safe from any thread."""
        return not self._connection.failures and time.monotonic() < self._unanswered_since + within

    def run(self) -> None:
        """Poll until stopped or, with `once`, until nothing is left to do."""
        with self._connection.installed(), self._selector, self._wakeup_reader, self._wakeup_writer:
            while not self._stopping:
                pause = self._connection.retry_at - time.monotonic()
                if pause > 0:
                    self._stop_listening()
                    self._poll_at = 0
                    self._sleep(pause)
                else:
                    with self._connection.use():
                        self._poll_or_sleep()
                self._note_endings()

    def _note_endings(self) -> None:
        """Bring the next poll forward for the passes that have ended."""
        if self._ended.empty():
            return
        if self._saturated or self._once:
            gather(lambda: min(self._passes.count_busy(), ENOUGH - self._ended.qsize()), self._passes.emptied.wait)
            self._poll_at = 0
        while not self._ended.empty():
            self._poll_at = min(self._poll_at, self._ended.get())

    def _poll_or_sleep(self) -> None:
        """Poll if a notification has arrived or a poll is due. Otherwise sleep."""
        now = time.monotonic()
        heard = self._check_listener()
        if heard or now >= min(self._poll_at, self._burst_ends_at):
            # A sender does not notify again for a moment, so poll once more when that moment is over.
            if heard or now >= self._burst_ends_at:
                self._burst_ends_at = now + wakeups.BURST if heard and self._listener and self._listener.socket else inf
            self._unanswered_since = min(self._unanswered_since, now)
            self._poll(now)
            self._unanswered_since = inf
        else:
            interval = self._listener.interval if self._listener else inf
            # Check the listener at fixed times, which the worker's own activity does not delay. They need not be exact.
            to_beat = interval - now % interval + _SELECT_RESOLUTION
            self._sleep(min(self._poll_at - now, self._burst_ends_at - now, to_beat))

    def _check_listener(self) -> bool:
        """Return whether there may be new work. A new listener counts, since it may have missed a notification."""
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
        """Sleep for up to `seconds`. A notification or the end of a pass ends the sleep early."""
        self._asleep = True
        if self._ended.empty():
            if seconds < _SELECT_RESOLUTION:
                time.sleep(max(seconds, 0))
            elif any(
                key.fileobj is self._wakeup_reader for key, _ in self._selector.select(seconds - _SELECT_RESOLUTION)
            ):
                self._wakeup_reader.recv(4096)
        self._asleep = False

    def _poll(self, now: float) -> None:
        """Claim and start as many runs as there is room for, run the periodic jobs, and decide when to poll again."""
        room = self._passes.room()
        was_idle = not self._passes
        # A worker that was delayed must renew its own late leases, and not take those runs over.
        late = now - conf.get().lease.total_seconds() / 2
        spared = [lease.run_id for lease in self._passes.leases() if lease.renewed_at < late]
        with self._outage.write_lock:
            polled = claims.poll(
                room,
                self._queues,
                take_over=self._outage.is_over,
                take_over_until=self._clock.latest_expected(),
                spared=spared,
                passed_over=self._passes.capacity.passed_over(),
                jobs=self._jobs,
                unflushed=True,
            )
        self._connection.has_written()
        jump = self._clock.note(polled.now, now)
        self._saturated = len(polled.claims) == room and polled.is_any_due
        again = not self._start(polled.claims)
        again |= self._follow_clock(jump, polled.now)
        # With no room, the next due time does not matter. But room may appear without the end of a pass.
        moments = [polled.now + _SATURATED_POLL if self._saturated else polled.next_due]
        for job, next_time in zip(self._jobs, polled.job_times, strict=True):
            state = WorkerState(self._outage.write_lock, self._outage.is_over, self._clock.is_trusted)
            try:
                moment = job.run_in_worker(polled.now, next_time, state)
            except UnreadableValueError as error:
                # One run's missing key must not stop the worker.
                logger.error("%s is held up: %s", type(job).__name__, error)
                moment = None
            again |= moment == polled.now
            moments.append(moment)
        pauses = [(moment - polled.now) / instants.SECOND for moment in moments if moment]
        self._poll_at = 0 if again else now + min([self._poll_interval, *pauses])
        if self._once and was_idle and not (again or polled.claims):
            self._stopping = True

    def _follow_clock(self, jump: float, now: int) -> bool:
        """Deal with a jump of the database's clock by this many seconds. Return whether to poll again at once."""
        if jump:
            logger.warning("The database's clock has jumped by %+.0f s.", jump)
        if jump > 0:
            self._outage.allow_for_renewals(conf.get().lease.total_seconds())
        elif jump < 0:
            self._set_back_from = now - round((jump - self._poll_interval) * instants.SECOND)
        if self._has_checked_clock and self._set_back_from is None:
            return False
        with self._outage.write_lock:
            if self._set_back_from is None:
                clock_jumps.recover_if_set_back()
            else:
                clock_jumps.recover(self._set_back_from)
                self._jobs = periodic_jobs.new_jobs()
        self._has_checked_clock = True
        self._set_back_from = None
        return True

    def _start(self, claimed: list[Claim]) -> bool:
        """Start a pass for each claim that the quarantine admits. Return False if any run had to be handed back."""
        refused = []
        for claim in claimed:
            if quarantine.admits(claim.lease, self._passes.leases, self._passes.capacity.concurrency):
                self._start_pass(claim)
            else:
                refused.append(claim)
        for claim in refused:
            endings.finish(claim, outcomes.QUARANTINED)
            log.event(claim.run, "%s", outcomes.QUARANTINED.note)
        return not refused
