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
from django_durable.replay import outcomes
from django_durable.store import admission, claims, endings, signals
from django_durable.store.claims import Claim
from django_durable.worker import quarantine
from django_durable.worker.gathering import ENOUGH, gather
from django_durable.worker.links import Link, Outage
from django_durable.worker.scheduling import Scheduling
from django_durable.worker.slots import Slots

# A selector rounds its timeout up to this.
_GRAIN = 0.001
_LOCKED = instants.SECOND // 20


class Claimer:
    def __init__(self, slots: Slots, outage: Outage, queues: Sequence[str], poll_interval: float, once: bool) -> None:
        self._slots = slots
        self._outage = outage
        self._queues = queues
        self._poll_interval = poll_interval
        self._once = once
        self._link = Link(outage)
        self._ear: wakeups.Ear | None = None
        self._stopping = self._asleep = self._saturated = False
        # For each pass that has ended, when its run is due again.
        self._ended: SimpleQueue[float] = SimpleQueue()
        self._alarm, self._bell = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._alarm, selectors.EVENT_READ)
        # On the monotonic clock.
        self._look_at, self._burst_ends_at = 0.0, inf
        self._unanswered_since = -inf
        self._scheduling = Scheduling(outage.turn)
        self._route_after = 0

    def pass_ended(self, due_again_at: float) -> None:
        """From any thread."""
        self._ended.put(due_again_at)
        if self._asleep:
            self._asleep = False
            with suppress(OSError):
                self._bell.send(b".")

    def stop(self) -> None:
        self._stopping = True
        self.pass_ended(0)

    def is_answered(self, within: float) -> bool:
        """From any thread. Whether its latest look for work succeeded, or has not yet taken that many seconds."""
        return not self._link.failures and time.monotonic() < self._unanswered_since + within

    def run(self) -> None:
        """Until it is stopped or, with `once`, nothing is left to do."""
        with self._link.installed(), self._selector, self._alarm, self._bell:
            while not self._stopping:
                if (pause := self._link.retry_at - time.monotonic()) > 0:
                    self._stop_listening()
                    self._look_at = 0
                    self._sleep(pause)
                else:
                    with self._link.use():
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
                self._burst_ends_at = now + wakeups.BURST if heard and self._ear and self._ear.socket else inf
            self._unanswered_since = min(self._unanswered_since, now)
            self._look(now)
            self._unanswered_since = inf
        else:
            interval = self._ear.interval if self._ear else inf
            # On a fixed beat, which the worker's own activity does not push back. It need not be to the millisecond.
            to_beat = interval - now % interval + _GRAIN
            self._sleep(min(self._look_at - now, self._burst_ends_at - now, to_beat))

    def _hear(self) -> bool:
        if self._once or not conf.get().notify:
            return False
        if self._ear is None or self._ear.raw is not self._link.wrapper.connection:
            self._stop_listening()
            self._ear = wakeups.Ear(self._link.wrapper)
            if self._ear.socket is not None:
                self._selector.register(self._ear.socket, selectors.EVENT_READ)
            return True
        return self._ear.has_heard()

    def _stop_listening(self) -> None:
        if self._ear and self._ear.socket is not None:
            self._selector.unregister(self._ear.socket)
        self._ear = None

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
                schedules_after=self._scheduling.after,
                unflushed=True,
            )
        self._link.has_written()
        self._saturated = len(seen.claims) == room
        self._slots.awaited = seen.top_priority if self._saturated else None
        again = not self._start(seen.claims)
        if seen.has_unrouted:
            with self._outage.turn:
                woken, self._route_after = signals.route(self._route_after)
            again |= bool(woken or self._route_after)
        if seen.needs_admission:
            with self._outage.turn:
                again |= admission.admit_due(take_over=self._outage.is_over)
        schedules_at = self._scheduling.look(seen.now, seen.next_schedule)
        again |= schedules_at == seen.now
        # A line that needs a look and could not be given one is locked, and is tried again soon.
        lines_at = seen.now + _LOCKED if seen.needs_admission else seen.next_admission
        # With no room, a run that becomes due can wait for a pass to end.
        moments = (None if self._saturated else seen.next_due, schedules_at, lines_at)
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
