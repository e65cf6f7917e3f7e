"""What `timeout=` and `atomic=` cost a step that uses the database."""

import time

from django.apps import apps

from benchmarks.checks import expect
from benchmarks.probe import Kind
from benchmarks.results import Figures
from benchmarks.systems.durable import Durable

RUNS = 500


def steps_per_second(system: Durable, workflow: str) -> float:
    count = system.sized(RUNS)
    system.empty()
    expected = {system.start(workflow, 3 * each): 3 * each + 3 for each in range(count)}
    with system.worker("throughput") as worker:
        began = worker.wait_for_marks(Kind.STEP, 1, every=0.002)[0].time
        worker.wait_for_marks(Kind.STEP, 3 * count)
        system.wait_completed(worker, list(expected))
        elapsed = time.time() - began
        system.expect_results(worker, expected)
    inserted = apps.get_model("project", "Row").objects.order_by("value").values_list("value", flat=True)
    expect(list(inserted), list(range(3 * count)), "rows inserted")
    expect(system.checkpoints(list(expected)), 3 * count, "checkpoints")
    return 3 * count / elapsed


def against_plain_steps(system: Durable, workflow: str) -> Figures:
    # In this order, a machine that is getting faster or slower favours neither.
    order = "three_inserts", workflow, workflow, "three_inserts"
    first, second, third, fourth = (steps_per_second(system, each) for each in order)
    return {"steps_per_s": (second + third) / 2, "plain_steps_per_s": (first + fourth) / 2}


def timeouts(system: Durable) -> Figures:
    return against_plain_steps(system, "three_timed_inserts")


def atomic(system: Durable) -> Figures:
    return against_plain_steps(system, "three_atomic_inserts")
