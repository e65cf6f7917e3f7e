"""Whether this project's time and memory stay in proportion when a great deal of work comes at once."""

import contextlib
import time
from collections.abc import Callable

from benchmarks.checks import expect
from benchmarks.copies import Original
from benchmarks.databases import Postgres
from benchmarks.probe import Kind
from benchmarks.processes import Process
from benchmarks.results import Figures
from benchmarks.systems.durable import Durable

SMALL = 1_000
TIMERS = 50_000
CHECKED_RUNS = 10_000
MAPPED_INPUTS = 10_000
SOAK_RUNS = 100_000


def small_then_large(system: Durable, measure: Callable[[Durable, int], Figures], large: int) -> Figures:
    small = measure(system, system.sized(SMALL))
    return {
        **measure(system, system.sized(large)),
        **{f"small_{name}": value for name, value in small.items()},
    }


def park(system: Durable, workflow: str, argument: int, count: int) -> None:
    """Leave exactly `count` runs in the database, all suspended."""
    system.empty()
    run_id = system.start(workflow, argument)
    with system.worker("latency") as worker:
        system.wait_parked(worker, [run_id])
    Original(run_id).copy(count - 1)
    expect(system.runs(status="suspended").count(), count, "parked runs")


def wait_all_completed(system: Durable, worker: Process, count: int) -> None:
    worker.wait_until(lambda: system.runs(status="completed").count() == count, "every run to end", every=0.02)


def fire_timers(system: Durable, count: int) -> Figures:
    # Time enough to make the copies and start the worker.
    due = int(time.time() + 4 + count / 20_000)
    park(system, "alarm", due * 1000, count)
    with system.worker("throughput") as worker:
        awake = worker.wait_for_marks(Kind.AWAKE, count, every=0.05)
        wait_all_completed(system, worker, count)
        expect(len(worker.probe.marks(Kind.AWAKE)), count, "timers fired")
        expect(sum(mark.time < due for mark in awake), 0, "timers fired early")
        return {"seconds": awake[-1].time - awake[0].time, "peak_mb": worker.peak_memory()}


def timers(system: Durable) -> Figures:
    return small_then_large(system, fire_timers, TIMERS)


def check_runs(system: Durable, count: int) -> Figures:
    park(system, "listen_after_steps", 3, count)
    began, peak = time.perf_counter(), 0.0
    with Process("django", "durable", "check") as process:
        # wait4() would report the harness's own peak, which a child inherits across exec.
        while process.child.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                peak = process.peak_memory()
            time.sleep(0.01)
        seconds = time.perf_counter() - began
        expect(process.child.returncode, 0, "the exit status")
        expect(process.probe.marks(Kind.STEP), [], "steps run")
        expect(len(process.probe.marks(Kind.REPLAYED)), count, "runs replayed")
    return {"seconds": seconds, "peak_mb": peak}


def check(system: Durable) -> Figures:
    return small_then_large(system, check_runs, CHECKED_RUNS)


def map_inputs(system: Durable, count: int) -> Figures:
    system.empty()
    with system.worker("throughput") as worker:
        system.warm_up(worker)
        steps = len(worker.probe.marks(Kind.STEP)) + count
        began = time.perf_counter()
        run_id = system.start("fan_out", count)
        worker.wait_for_marks(Kind.STEP, steps)
        system.wait_completed(worker, [run_id], every=0.01)
        figures = {"input_ms": 1000 * (time.perf_counter() - began) / count, "peak_mb": worker.peak_memory()}
        system.expect_results(worker, {run_id: list(range(1, count + 1))})
        expect(len(worker.probe.marks(Kind.STEP)), steps, "steps run")
    return figures


def fan_out(system: Durable) -> Figures:
    return small_then_large(system, map_inputs, MAPPED_INPUTS)


def soak(system: Durable) -> Figures:
    assert isinstance(system.server, Postgres)
    count = system.sized(SOAK_RUNS, least=10)
    first = system.start("three_steps", 0)
    Original(first).copy(count - 1)
    memory, connections = [], []
    with system.worker("throughput") as worker:
        began = worker.wait_for_marks(Kind.STEP, 1)[0].time
        server_cpu = system.server.cpu_seconds()
        for tenth in range(1, 11):
            worker.wait_for_marks(Kind.STEP, 3 * count * tenth // 10, every=0.05)
            memory.append(worker.memory())
            connections.append(len(system.worker_connections()))
        wait_all_completed(system, worker, count)
        seconds, server_cpu = time.time() - began, system.server.cpu_seconds() - server_cpu
        expect(len(worker.probe.marks(Kind.STEP)), 3 * count, "steps run")
        system.expect_results(worker, {first: 3})
    expect(system.runs(checkpoints__status="completed").count(), 3 * count, "checkpoints")
    return {
        "runs_per_s": count / seconds,
        "database_ms": 1000 * server_cpu / count,
        "memory_mb": memory[-1],
        "small_memory_mb": memory[0],
        "connections": max(connections),
        "small_connections": connections[0],
    }
