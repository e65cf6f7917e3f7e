"""What it costs to do many things at once in one run: in branches, or in an async workflow."""

import random
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from benchmarks.checks import expect
from benchmarks.probe import Kind
from benchmarks.processes import Process, cpu_seconds
from benchmarks.results import Figures
from benchmarks.steps import LAST, SLOW_STEP_SECONDS
from benchmarks.systems.durable import Durable
from benchmarks.workloads import throughput
from benchmarks.workloads.latency import time_delivery

WIDTH = 100
RUNS = 10
SLEEPERS = 1_000
SETTLING_SECONDS = 0.5
FEW_WAITERS = 100
MANY_WAITERS = 1_000
WAITER_SIGNALS = 15
SLOW_STEPS = 300
SLOT_SIGNALS = 10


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


def _signal_waiters(system: Durable, count: int) -> Figures:
    """Time signals to one run with `count` branches. A signalled branch waits again, so as many always wait."""
    totals = [0] * count
    with system.worker("latency") as worker:
        run_id = system.start("listen_in_branches", count)
        system.wait_parked(worker, [run_id])

        def time_one(payload: int) -> float:
            branch = random.randrange(count)
            totals[branch] += payload
            milliseconds = time_delivery(worker, partial(system.signal_branch, run_id, branch, payload), payload)
            system.wait_parked(worker, [run_id])
            return milliseconds

        # The first signal is not counted, since the worker has not yet resumed any run.
        time_one(0)
        cpu_before = cpu_seconds(worker.child.pid)
        delays = [time_one(payload) for payload in range(1, WAITER_SIGNALS + 1)]
        cpu_used = cpu_seconds(worker.child.pid) - cpu_before

        for branch in range(count):
            system.signal_branch(run_id, branch, LAST)
        system.expect_results(worker, {run_id: [total + LAST for total in totals]})
        expect(len(worker.probe.marks(Kind.RECEIVED)), 1 + WAITER_SIGNALS + count, "signals received")
    return {"signal_ms": median(delays), "cpu_ms": 1000 * cpu_used / WAITER_SIGNALS}


def waiters(system: Durable) -> Figures:
    few = _signal_waiters(system, system.sized(FEW_WAITERS))
    many = _signal_waiters(system, system.sized(MANY_WAITERS))
    return {**many, **{f"small_{name}": value for name, value in few.items()}}


def slots(system: Durable) -> Figures:
    """Time signals to other runs while one run has more slow steps to do than the worker has slots."""
    count = system.sized(SLOW_STEPS, least=50)
    with system.worker("latency") as worker:
        listeners = [system.start("listen", key) for key in range(SLOT_SIGNALS)]
        system.wait_parked(worker, listeners)
        expected = {system.start("slow_steps_in_branches", count): list(range(1, count + 1))}
        worker.wait_for_marks(Kind.STEP, 1)

        # A signal does not wait for the one before it. If it did, a first signal that waited for
        # all of the branches would leave an idle worker to the rest.
        sent_at = {}
        for key, run_id in enumerate(listeners):
            time.sleep(random.uniform(SLOW_STEP_SECONDS, 2 * SLOW_STEP_SECONDS))
            payload = LAST + key
            expected[run_id] = payload
            sent_at[payload] = time.time()
            system.signal(run_id, key, 0, payload)
            if len(worker.probe.marks(Kind.STEP)) > count / 2:
                break

        worker.wait_for_marks(Kind.STEP, count)
        system.expect_results(worker, expected)
        received = worker.probe.marks(Kind.RECEIVED)
        expect(sorted(mark.key for mark in received), list(sent_at), "signals received")
        expect(len(worker.probe.marks(Kind.STEP)), count, "steps run")
    delays = [1000 * (mark.time - sent_at[mark.key]) for mark in received]
    return {"longest_ms": max(delays), "p50_ms": median(delays)}
