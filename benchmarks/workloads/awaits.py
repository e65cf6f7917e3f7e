"""How many runs a second a system completes when each awaits a slow provider, and what that costs its worker."""

import time

import psycopg

from benchmarks.checks import expect
from benchmarks.probe import Kind
from benchmarks.results import Figures
from benchmarks.systems.base import System

RUNS = 3_000
SECONDS_BETWEEN_SAMPLES = 0.02


def _count_connections(observer: psycopg.Connection) -> int:
    statement = (
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'"
    )
    return observer.execute(statement).fetchall()[0][0]


def awaits(system: System) -> Figures:
    count = system.sized(RUNS)
    expected = {system.start("awaits", value): value + 1 for value in range(count)}
    with psycopg.connect(system.url, autocommit=True) as observer:
        own_connections = _count_connections(observer)
        connections = []

        def all_steps_returned() -> bool:
            connections.append(_count_connections(observer) - own_connections)
            return len(worker.probe.marks(Kind.AWAKE)) >= count

        with system.worker("awaiting") as worker:
            # The clock starts with the first line of the first step, which leaves out the start of the process.
            began = min(worker.wait_for_marks(Kind.STEP, 1, every=0.002)).time
            worker.wait_until(all_steps_returned, "the steps to return", every=SECONDS_BETWEEN_SAMPLES)
            system.wait_completed(worker, list(expected))
            seconds = time.time() - began
            figures = {"runs_per_s": count / seconds, "peak_mb": worker.peak_memory(), "connections": max(connections)}
            system.expect_results(worker, expected)
            expect(sorted(mark.key for mark in worker.probe.marks(Kind.STEP)), list(range(count)), "steps run")
    expect(system.checkpoints(list(expected)), count, "checkpoints")
    return figures
