"""How soon a waiting run goes on, after a signal or at the end of a sleep."""

import random
import statistics
import time
from collections.abc import Callable, Sequence

from benchmarks.checks import expect
from benchmarks.probe import Kind
from benchmarks.processes import Process
from benchmarks.results import Figures
from benchmarks.steps import LAST, SLEEP_SECONDS
from benchmarks.systems.base import System

SIGNALS = 100
WARM_UP_SIGNALS = 10
SLEEPS = 200
SECONDS_BETWEEN_SLEEPS = 0.0025


def percentiles(milliseconds: Sequence[float]) -> Figures:
    cuts = statistics.quantiles(milliseconds, n=100, method="inclusive")
    return {"p50_ms": cuts[49], "p99_ms": cuts[98]}


def time_signal(system: System, worker: Process, run_id: str, key: int, index: int, payload: int) -> float:
    return time_delivery(worker, lambda: system.signal(run_id, key, index, payload), payload)


def time_delivery(worker: Process, send: Callable[[], None], payload: int) -> float:
    """Milliseconds from the call that sends a signal to the first line of the step that follows it."""
    seen = len(worker.probe.marks(Kind.RECEIVED))
    # The worker goes idle first. A fixed gap could fall into step with a poll.
    time.sleep(random.uniform(0.008, 0.016))
    sent = time.time()
    send()
    received = worker.wait_for_marks(Kind.RECEIVED, seen + 1)[seen]
    expect(received.key, payload, "the payload received")
    return 1000 * (received.time - sent)


def time_parked_runs(system: System, worker: Process) -> Figures:
    count = WARM_UP_SIGNALS + system.sized(SIGNALS, least=10)
    run_ids = [system.start("listen", key) for key in range(count)]
    system.wait_parked(worker, run_ids)
    delays = [time_signal(system, worker, run_id, key, 0, LAST + key) for key, run_id in enumerate(run_ids)]
    system.expect_results(worker, {run_id: LAST + key for key, run_id in enumerate(run_ids)})
    expect(len(worker.probe.marks(Kind.RECEIVED)), count, "signals received")
    return percentiles(delays[WARM_UP_SIGNALS:])


def latency(system: System) -> Figures:
    with system.worker("latency") as worker:
        return {**time_parked_runs(system, worker), "idle_cpu_percent": worker.cpu_percent(1)}


def lateness(system: System) -> Figures:
    count = system.sized(SLEEPS, least=10)
    with system.worker("lateness") as worker:
        system.warm_up(worker)
        expected = {}
        began = time.monotonic()
        for key in range(count):
            # Paced, so that a system with a slower client does not get a gentler load.
            time.sleep(max(0, began + key * SECONDS_BETWEEN_SLEEPS - time.monotonic()))
            expected[system.start("nap", key)] = key
        awake = worker.wait_for_marks(Kind.AWAKE, count, every=0.05)
        system.expect_results(worker, expected)
        # A replay marks again. The sleep began at the first mark.
        asleep = {mark.key: mark.time for mark in reversed(worker.probe.marks(Kind.ASLEEP))}
    expect(sorted(mark.key for mark in awake), list(range(count)), "runs woken")
    delays = [1000 * (mark.time - asleep[mark.key] - SLEEP_SECONDS) for mark in awake]
    return {**percentiles(delays), "early": sum(delay < 0 for delay in delays)}
