"""What a worker costs while it has nothing to do."""

import time

from benchmarks.results import Figures
from benchmarks.steps import LAST
from benchmarks.systems.base import System

PARKED_RUNS = 2_000
IDLE_SECONDS = 3


def idle(system: System) -> Figures:
    with system.worker("footprint") as worker:
        system.warm_up(worker)
        time.sleep(0.1)
        return {"cpu_percent": worker.cpu_percent(IDLE_SECONDS), "memory_mb": worker.memory()}


def parked(system: System) -> Figures:
    with system.worker("footprint") as worker:
        run_ids = [system.start("listen", key) for key in range(system.sized(PARKED_RUNS))]
        system.wait_parked(worker, run_ids)
        figures = {"memory_mb": worker.memory(), "threads": worker.threads()}
        system.signal(run_ids[0], 0, 0, LAST)
        system.expect_results(worker, {run_ids[0]: LAST})
    return figures
