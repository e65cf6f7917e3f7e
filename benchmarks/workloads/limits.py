"""What limits cost, and whether runs that cannot go delay those that can."""

import random
import statistics
import time

from django.apps import apps
from django.db import connection

import django_durable
from benchmarks.checks import PATIENCE, expect
from benchmarks.copies import Original
from benchmarks.probe import Kind
from benchmarks.processes import Process
from benchmarks.results import Figures
from benchmarks.systems.durable import Durable
from benchmarks.workloads.throughput import drain

BACKLOG = 1_000_000
LIMITED_RUNS = 3_000
LARGE_KEY_RUNS = 100_000
SMALL_KEYS = 40
STARTS_IN_WINDOW = 90_000
RATED_RUNS = 100
# A ticket's times are in microseconds.
SECOND = 1_000_000


def fill_with_backlogs(system: Durable) -> None:
    holder, behind = system.start("listen_in_turn", 0), system.start("listen_in_turn", 0)
    with system.worker("latency") as worker:
        system.wait_parked(worker, [holder])
    elsewhere, unknown = django_durable.start("three_steps", 0, queue="bulk").id, system.start("three_steps", 0)
    system.runs(pk=unknown).update(workflow="unknown")
    for original in [Original(each) for each in (behind, elsewhere, unknown)]:
        original.copy(system.sized(BACKLOG) - 1)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")
        cursor.execute("CHECKPOINT")
    expect(system.runs(status="pending").count(), 3 * system.sized(BACKLOG), "pending runs")


def limited(system: Durable) -> Figures:
    names = {
        "three_steps": "unlimited_runs_per_s",
        "three_in_turn": "runs_per_s",
        "three_limited_steps": "steps_runs_per_s",
    }
    rates: dict[str, list[float]] = {name: [] for name in names}
    for name in (*names, *reversed(names)):
        system.empty()
        rates[name].append(drain(system, name, LIMITED_RUNS)["runs_per_s"])
    return {figure: statistics.harmonic_mean(rates[name]) for name, figure in names.items()}


def _fill_window(system: Durable, count: int) -> None:
    """Record `count` starts, spread over the last 23 hours, and let a worker merge them as it does real ones."""
    tickets = apps.get_model("django_durable", "LimitTicket").objects
    queue = tickets.values("line", "name", "key", "concurrency", "rate", "period", "priority")[0]
    hour = 3600 * SECOND
    first_end = int(time.time()) * SECOND + hour
    ends = (first_end + 23 * hour * number // count for number in range(count))
    spent = (tickets.model(**queue, state="spent", counts_until=end, look_at=0) for end in ends)
    tickets.bulk_create(spent, batch_size=2000)
    with system.worker("throughput") as worker:
        unmerged = tickets.filter(look_at=0)
        patience = PATIENCE + count / 200
        worker.wait_until(lambda: not unmerged.exists(), "the starts to be merged", every=0.2, patience=patience)
    expect(sum(starts or 1 for starts in tickets.values_list("starts", flat=True)) >= count, True, "starts counted")
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")


def full_window(system: Durable) -> Figures:
    def step_ms() -> float:
        return 1000 / (3 * drain(system, "three_daily_steps", RATED_RUNS)["runs_per_s"])

    empty_ms = step_ms()
    _fill_window(system, system.sized(STARTS_IN_WINDOW))
    return {"step_ms": step_ms(), "empty_step_ms": empty_ms}


def _time_new_keys(system: Durable, worker: Process, first_key: int) -> float:
    delays = []
    for key in range(first_key, first_key + system.sized(SMALL_KEYS, least=10)):
        seen = len(worker.probe.marks(Kind.RECEIVED))
        time.sleep(random.uniform(0.02, 0.04))
        began = time.time()
        system.start("for_tenant", key)
        received = worker.wait_for_marks(Kind.RECEIVED, seen + 1)[seen]
        expect(received.key, key, "the key that ran")
        delays.append(1000 * (received.time - began))
    return statistics.median(delays)


def fairness(system: Durable) -> Figures:
    with system.worker("latency") as worker:
        system.warm_up(worker)
        _time_new_keys(system, worker, 1)
        idle_ms = _time_new_keys(system, worker, 1001)
    Original(system.start("for_tenant", 0)).copy(system.sized(LARGE_KEY_RUNS, least=2000) - 1)
    with system.worker("latency") as worker:
        worker.wait_for_marks(Kind.STEP, 1)
        _time_new_keys(system, worker, 2001)
        steps = len(worker.probe.marks(Kind.STEP))
        first_ms = _time_new_keys(system, worker, 3001)
        expect(len(worker.probe.marks(Kind.STEP)) > steps, True, "the large key going on meanwhile")
    return {"first_ms": first_ms, "idle_first_ms": idle_ms}
