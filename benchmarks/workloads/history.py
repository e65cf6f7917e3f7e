"""What a signal costs a run as its history grows."""

import os
from statistics import median

from benchmarks.checks import expect
from benchmarks.probe import Kind
from benchmarks.processes import Process
from benchmarks.results import Figures
from benchmarks.steps import LAST, SIGNALS_PER_GENERATION
from benchmarks.systems.base import System
from benchmarks.workloads.latency import time_signal

SIGNALS = 1_000
GENERATIONS = 100
CHECKPOINTS = 2_000
# A figure for the nth signal is the median of those from n - REACH to n + REACH.
REACH = 7
EARLY = 10


def time_parked_run(system: System, worker: Process, run_id: str, index: int) -> float:
    system.wait_parked(worker, [run_id])
    return time_signal(system, worker, run_id, 0, index, index)


def early_and_late(system: System, workflow: str, late: int) -> Figures:
    """Time a run's signals around the 10th and around number `late`. The rest are sent at full speed."""
    with system.worker("latency") as worker:
        run_id = system.start(workflow, 0)
        figures = {}
        sent = 0
        for name, number in (("early_ms", EARLY), ("late_ms", late)):
            window = range(number - 1 - REACH, number + REACH)
            for index in range(sent, window.start):
                system.signal(run_id, 0, index, index)
            worker.wait_for_marks(Kind.RECEIVED, window.start)
            figures[name] = median(time_parked_run(system, worker, run_id, index) for index in window)
            sent = window.stop
        system.signal(run_id, 0, sent, LAST)
        system.expect_results(worker, {run_id: sum(range(sent)) + LAST})
        received = [mark.key for mark in worker.probe.marks(Kind.RECEIVED)]
    expect(received, [*range(sent), LAST], "signals received")
    return figures


def history(system: System) -> Figures:
    return early_and_late(system, "listen", system.sized(SIGNALS, least=50))


def async_history(system: System) -> Figures:
    late = system.sized(SIGNALS, least=50)
    sync_ms = early_and_late(system, "listen", late)["late_ms"]
    return {**early_and_late(system, "listen_async", late), "sync_late_ms": sync_ms}


def continue_as_new(system: System) -> Figures:
    # Both windows lie at the same place in their generation, so only the run's age differs.
    return early_and_late(system, "listen_afresh", system.sized(GENERATIONS) * SIGNALS_PER_GENERATION + EARLY)


def replay(system: System) -> Figures:
    count = system.sized(CHECKPOINTS, least=100)
    indexes = range(2 * REACH + 1)
    os.environ["BENCHMARK_ALWAYS_REPLAY"] = "1"
    with system.worker("latency") as worker:
        short, long = (system.start("listen_after_steps", steps) for steps in (0, count))
        worker.wait_for_marks(Kind.STEP, count)
        extra_ms = [
            time_parked_run(system, worker, long, index) - time_parked_run(system, worker, short, index)
            for index in indexes
        ]
        for run_id in (short, long):
            system.signal(run_id, 0, len(indexes), LAST)
        total = sum(indexes) + LAST
        system.expect_results(worker, {short: total, long: count + total})
        expect(len(worker.probe.marks(Kind.STEP)), count, "steps run")
    return {"checkpoint_us": 1000 * median(extra_ms) / count}
