"""How many runs a second a system starts, and how many it completes."""

import time

from benchmarks.checks import expect
from benchmarks.databases import Postgres
from benchmarks.probe import Kind
from benchmarks.results import Figures
from benchmarks.systems.base import System

RUNS = 1_000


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
    count = system.sized(runs)
    expected = {system.start(workflow, value): value + 3 for value in range(count)}
    server = system.server if isinstance(system.server, Postgres) else None
    with system.worker("throughput") as worker:
        # The clock starts with the first step, which leaves out the start of the process.
        began = worker.wait_for_marks(Kind.STEP, 1, every=0.002)[0].time
        server_cpu = server.cpu_seconds() if server else 0.0
        # Asking the database before the last step would take CPU from the system under test.
        worker.wait_for_marks(Kind.STEP, 3 * count)
        system.wait_completed(worker, list(expected))
        figures = {"runs_per_s": count / (time.time() - began)}
        if server:
            figures["database_ms"] = 1000 * (server.cpu_seconds() - server_cpu) / count
        system.expect_results(worker, expected)
        expect(len(worker.probe.marks(Kind.STEP)), 3 * count, "steps run")
    expect(system.checkpoints(list(expected)), 3 * count, "checkpoints")
    return figures
