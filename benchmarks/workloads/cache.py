"""A worker's memory when it has been offered more suspended passes than its cache should keep."""

import random
import time
from collections.abc import Callable
from functools import partial

from django.db import connection

from benchmarks.checks import expect
from benchmarks.copies import Original
from benchmarks.probe import Kind
from benchmarks.results import Figures
from benchmarks.steps import LAST
from benchmarks.systems.durable import Durable

# The long runs' results alone come to 50 MB, so a worker that kept every pass would miss the target.
LONG_RUNS = 200
MESSAGES = 250
BRANCHED_RUNS = 20
BRANCHES = 500
ROUNDS = 2
SETTLING_SECONDS = 0.5


def _park(system: Durable, workflow: str, argument: int, count: int) -> list[str]:
    """Leave `count` suspended runs of this workflow, of which no worker has a pass, and return their ids."""
    before = set(system.runs().values_list("pk", flat=True))
    run_id = system.start(workflow, argument)
    with system.worker("latency") as worker:
        system.wait_parked(worker, [run_id])
    Original(run_id).copy(count - 1)
    run_ids = sorted(set(system.runs(status="suspended").values_list("pk", flat=True)) - before)
    expect(len(run_ids), count, "parked runs")
    return run_ids


def full_cache(system: Durable) -> Figures:
    long_runs = _park(system, "listen_after_messages", MESSAGES, system.sized(LONG_RUNS))
    branched_runs = _park(system, "listen_in_branches", BRANCHES, system.sized(BRANCHED_RUNS))
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE")
    senders: dict[str, Callable[[int], None]] = {
        **{run_id: partial(system.signal, run_id, 0, 0) for run_id in long_runs},
        **{run_id: partial(system.signal_branch, run_id, 0) for run_id in branched_runs},
    }
    # The two kinds are mixed, in the same order in every trial, so that the cache ends up with some of each.
    order = list(senders)
    random.Random(0).shuffle(order)

    with system.worker("latency") as worker:
        for number, run_id in enumerate(order * ROUNDS, 1):
            senders[run_id](1)
            worker.wait_for_marks(Kind.RECEIVED, number, every=0.002)
        system.wait_parked(worker, order)
        time.sleep(SETTLING_SECONDS)
        figures = {"memory_mb": worker.memory(), "peak_mb": worker.peak_memory()}
        expect(len(worker.probe.marks(Kind.RECEIVED)), ROUNDS * len(order), "signals received")
        senders[long_runs[0]](LAST)
        system.expect_results(worker, {long_runs[0]: ROUNDS + LAST + MESSAGES})
    return figures
