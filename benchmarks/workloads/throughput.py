"""How many runs a second a system starts, and how many it completes."""

import time

from django.apps import apps

from benchmarks.checks import expect
from benchmarks.databases import Postgres
from benchmarks.probe import Kind
from benchmarks.results import Figures
from benchmarks.systems.base import Goal, System
from benchmarks.systems.durable import Durable

RUNS = 1_000
LONG_DRAIN_RUNS = 3_000


def starts(system: System) -> Figures:
    count = system.sized(RUNS)
    for value in range(20):
        system.start("three_steps", value)
    began = time.perf_counter()
    run_ids = [system.start("three_steps", value) for value in range(count)]
    elapsed = time.perf_counter() - began
    expect(system.stored(run_ids), count, "stored runs")
    return {"starts_per_s": count / elapsed}


def drain(system: System, workflow: str = "three_steps", runs: int = RUNS) -> Figures:
    expected = {system.start(workflow, value): value + 3 for value in range(system.sized(runs))}
    figures = _work_off(system, "throughput", expected, steps=3)
    expect(system.checkpoints(list(expected)), 3 * len(expected), "checkpoints")
    return figures


def long_drain(system: System) -> Figures:
    return drain(system, runs=LONG_DRAIN_RUNS)


def orm(system: Durable) -> Figures:
    apps.get_model("project", "Row").objects.create(pk=1, value=0)
    return drain(system, "three_queries", LONG_DRAIN_RUNS)


def waits(system: System) -> Figures:
    expected = {}
    for key in range(system.sized(RUNS)):
        run_id = system.start("waits", key)
        system.signal(run_id, key, 0, 2 * key)
        expected[run_id] = 3 * key + 2
    return _work_off(system, "waiting", expected, steps=2)


def _work_off(system: System, goal: Goal, expected: dict[str, int], steps: int) -> Figures:
    count = len(expected)
    server = system.server if isinstance(system.server, Postgres) else None
    with system.worker(goal) as worker:
        # The clock starts with the first step, which leaves out the start of the process.
        began = min(worker.wait_for_marks(Kind.STEP, 1, every=0.002)).time
        server_cpu = server.cpu_seconds() if server else 0.0
        # Asking the database before the last step would take CPU from the system under test.
        worker.wait_for_marks(Kind.STEP, steps * count)
        system.wait_completed(worker, list(expected))
        figures = {"runs_per_s": count / (time.time() - began)}
        if server:
            figures["database_ms"] = 1000 * (server.cpu_seconds() - server_cpu) / count
        system.expect_results(worker, expected)
        expect(len(worker.probe.marks(Kind.STEP)), steps * count, "steps run")
    return figures
