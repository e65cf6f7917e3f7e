"""What it costs to do many things at once in one run: in branches, or in an async workflow."""

import time
from collections.abc import Callable

from benchmarks.checks import expect
from benchmarks.probe import Kind
from benchmarks.processes import Process
from benchmarks.results import Figures
from benchmarks.systems.durable import Durable
from benchmarks.workloads import throughput

WIDTH = 100
RUNS = 10
SLEEPERS = 1_000
SETTLING_SECONDS = 0.5


def _in_turns(measure: Callable[[str], float], workflow: str, baseline: str) -> tuple[float, float]:
    # In this order, a machine that is getting faster or slower favours neither.
    first, second, third, fourth = map(measure, (baseline, workflow, workflow, baseline))
    return (second + third) / 2, (first + fourth) / 2


def _step_ms(system: Durable, worker: Process, workflow: str, runs: int) -> float:
    """One run at a time, since steps of several runs would share commits as branches do."""
    elapsed = 0.0
    for _ in range(runs):
        before = len(worker.probe.marks(Kind.STEP))
        run_id = system.start(workflow, WIDTH)
        marks = worker.wait_for_marks(Kind.STEP, before + WIDTH, every=0.002)
        system.wait_completed(worker, [run_id])
        # From the start, or setting up the branches would be left out.
        run = system.runs(pk=run_id).get()
        elapsed += (run.ended_at - run.created_at).total_seconds()
        expect(run.result, list(range(1, WIDTH + 1)), f"the result of run {run_id}")
        expect(sorted(each.key for each in marks[before:]), list(range(WIDTH)), "steps run")
        expect(system.checkpoints([run_id]), WIDTH, "checkpoints")
    return 1000 * elapsed / (runs * WIDTH)


def branches(system: Durable) -> Figures:
    workflows = "steps_in_branches", "steps_in_a_row"
    with system.worker("throughput") as worker:
        for workflow in workflows:
            _step_ms(system, worker, workflow, 1)
        branched, serial = _in_turns(lambda each: _step_ms(system, worker, each, system.sized(RUNS)), *workflows)
    return {"step_ms": branched, "serial_step_ms": serial}


def async_drain(system: Durable) -> Figures:
    def runs_per_second(workflow: str) -> float:
        system.empty()
        return throughput.drain(system, workflow)["runs_per_s"]

    awaited, plain = _in_turns(runs_per_second, "three_awaited_steps", "three_steps")
    return {"runs_per_s": awaited, "sync_runs_per_s": plain}


def sleepers(system: Durable) -> Figures:
    count = system.sized(SLEEPERS)
    with system.worker("throughput") as worker:
        system.warm_up(worker)
        time.sleep(SETTLING_SECONDS)
        idle = worker.memory()
        run_id = system.start("sleeping_branches", count)
        system.wait_parked(worker, [run_id])
        time.sleep(SETTLING_SECONDS)
        figures = {"memory_mb": worker.memory(), "idle_memory_mb": idle}
    expect(system.runs(pk=run_id, checkpoints__status="sleeping").count(), count, "sleeps")
    return figures
