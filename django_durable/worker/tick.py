"""`tick()`, which runs passes one at a time, with no worker."""

import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext, suppress

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import conf, db
from django_durable.db import clock, faults, revoking
from django_durable.engine import stacks
from django_durable.engine.execution import run_pass
from django_durable.engine.runner import Runner
from django_durable.runs import claims, clock_jumps, periodic_jobs
from django_durable.runs.leases import Claim


class InlineRunner(Runner):
    """Runs one pass at a time, on the caller's connections, while the calling thread waits."""

    def __init__(self) -> None:
        self._is_abandoned = False

    @property
    def stopping(self) -> bool:
        return self._is_abandoned

    def keeps_trying(self, seconds: float) -> bool:
        return not self._is_abandoned and super().keeps_trying(seconds)

    def run(self, claim: Claim) -> None:
        """Run a pass in a new thread, so that no `threading.local` carries anything from one run to the next."""
        wrappers = connections.all()
        context = contextvars.copy_context()
        done: Future[None] = Future()

        def work() -> None:
            stacks.adopt(context)
            for each in wrappers:
                connections[each.alias] = each
            try:
                run_pass(claim, self, wrappers)
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        # Inside a transaction no other worker can see the lease, and another connection could not renew it.
        heartbeat = nullcontext() if db.in_transaction() else _heartbeat(claim)
        for each in wrappers:
            each.inc_thread_sharing()
        try:
            with heartbeat:
                threading.Thread(target=context.run, args=[work], name="durable-pass", daemon=True).start()
                # The kernel may give a process signal to another thread. Its handler runs only once this one wakes.
                while not wait([done], timeout=0.2).done:
                    pass
        except BaseException:
            self._abandon(claim, wrappers)
            raise
        for each in wrappers:
            each.dec_thread_sharing()
        done.result()

    def _abandon(self, claim: Claim, wrappers: Sequence[BaseDatabaseWrapper]) -> None:
        """Cut a pass off from the database, because the caller was interrupted, as by Ctrl-C."""
        self._is_abandoned = True
        for each in wrappers:
            revoking.revoke(each)
            connections[each.alias] = connections.create_connection(each.alias)
        with suppress(Error):
            claims.expire(claim.lease)


@db.needs_tables
def tick() -> int:
    """Advance everything that is due, and return the number of passes."""
    if clock.override:
        return clock.override.drain()
    clock_jumps.recover_if_set_back()
    return sum(1 for _ in passes(InlineRunner().run))


def passes(run: Callable[[Claim], object]) -> Iterator[Claim]:
    """Call `run` with each claim until nothing is due, and yield the claim."""
    now = db.now()
    for job in periodic_jobs.new_jobs():
        job.before_tick(now)
    while claim := _claim_next():
        run(claim)
        yield claim


def _claim_next() -> Claim | None:
    """Claim one due run, and run the periodic jobs. Return None once there is no run and no job has work."""
    jobs = periodic_jobs.new_jobs()
    while True:
        polled = claims.poll(1, jobs=jobs)
        has_worked = False
        for job, next_time in zip(jobs, polled.job_times, strict=True):
            has_worked |= job.run_in_tick(polled.now, next_time, is_idle=not polled.claims)
        if polled.claims:
            return polled.claims[0]
        if not has_worked:
            return None


@contextmanager
def _heartbeat(claim: Claim) -> Iterator[None]:
    """Renew the claim's lease from another thread for as long as the block runs."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(conf.get().lease.total_seconds() / 3):
            try:
                claims.renew([claim.lease])
            except Error as error:
                faults.recover(error)
        connections.close_all()

    thread = threading.Thread(target=beat, name="durable-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
