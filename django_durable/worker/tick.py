"""`tick()`, which runs passes in the calling thread."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from django.db import Error, connections

from django_durable import conf, db
from django_durable.db import clock, faults
from django_durable.engine.execution import run_pass
from django_durable.engine.runner import Runner
from django_durable.runs import claims, periodic_jobs
from django_durable.runs.leases import Claim


class InlineRunner(Runner):
    """Runs a pass in the calling thread, while another thread renews its lease."""

    def around_pass(self, claim: Claim) -> AbstractContextManager[object]:
        # Inside a transaction no other worker can see the lease, and another thread could not renew it.
        return nullcontext() if db.in_transaction() else _heartbeat(claim)


@db.needs_tables
def tick() -> int:
    """Advance everything that is due, in this thread, and return the number of passes."""
    return clock.override.drain() if clock.override else sum(1 for _ in passes(InlineRunner()))


def passes(runner: Runner) -> Iterator[Claim]:
    """Run passes until nothing is due, and yield the claim of each."""
    now = db.now()
    for job in periodic_jobs.new_jobs():
        job.before_tick(now)
    while claim := _claim_next():
        run_pass(claim, runner)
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
