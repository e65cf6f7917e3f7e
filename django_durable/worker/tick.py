"""Passes in the calling thread."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from django.db import Error, connections

from django_durable import conf, db
from django_durable.calls.entry import call_workflow
from django_durable.db import clock, faults
from django_durable.replay.execution import run_pass
from django_durable.replay.runner import Runner
from django_durable.store import admission, claims, schedules, signals
from django_durable.store.claims import Claim


class InlineRunner(Runner):
    def around_pass(self, claim: Claim) -> AbstractContextManager[object]:
        # Inside a transaction no other worker can see the lease, and another thread could not renew it.
        return nullcontext() if db.in_transaction() else _heartbeat(claim)


@db.needs_tables
def tick() -> int:
    """Advance everything that is due, in this thread. Returns the number of passes."""
    return clock.override.drain() if clock.override else sum(1 for _ in passes(InlineRunner()))


def passes(runner: Runner) -> Iterator[Claim]:
    schedules.fire(db.now())
    while due := _next_due():
        run_pass(due[0], runner, call_workflow)
        yield due[0]


def _next_due() -> list[Claim]:
    is_routed = False
    while True:
        seen = claims.poll(1)
        has_admitted = seen.needs_admission and admission.admit_due()
        if seen.claims or not (has_admitted or (seen.has_unrouted and not is_routed)):
            return seen.claims
        if not has_admitted:
            signals.route_all()
            is_routed = True


@contextmanager
def _heartbeat(claim: Claim) -> Iterator[None]:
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
