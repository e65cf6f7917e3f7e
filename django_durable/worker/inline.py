"""Passes in the calling thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from django.db import Error, connections

from django_durable import conf, db, simulation
from django_durable.db import faults, run_sql
from django_durable.engine import claims, schedules, signals
from django_durable.engine.claims import Claim
from django_durable.engine.execution import run_pass
from django_durable.engine.journal import Runner


@db.needs_tables
def tick() -> int:
    """Advance everything that is due, in this thread. Returns the number of passes."""
    return sum(1 for _ in passes())


def passes() -> Iterator[Claim]:
    schedules.fire(db.now())
    while due := _next_due():
        with simulation.active._committing() if simulation.active else nullcontext():
            run_here(due[0], Runner())
        yield due[0]


def _next_due() -> list[Claim]:
    seen = claims.poll(1)
    if seen.claims or not seen.has_unrouted:
        return seen.claims
    signals.route_all()
    return claims.poll(1).claims


def run_here(claim: Claim, runner: Runner) -> None:
    # Inside a transaction no other worker can see the lease, and another thread could not renew it.
    with nullcontext() if simulation.active or db.in_transaction() else _heartbeat(claim):
        run_pass(claim, runner)


@contextmanager
def _heartbeat(claim: Claim) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(conf.get().lease.total_seconds() / 3):
            try:
                run_sql.renew([claim.renewal()], aware=True)
            except Error:
                faults.recover(suspect_all=True)
        connections.close_all()

    thread = threading.Thread(target=beat, name="durable-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
