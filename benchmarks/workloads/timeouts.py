"""What `timeout=` costs a step that uses the database."""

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


def timeouts(system: Durable) -> Figures:
    # In this order, a machine that is getting faster or slower favours neither.
    order = "three_inserts", "three_timed_inserts", "three_timed_inserts", "three_inserts"
    first, second, third, fourth = (steps_per_second(system, workflow) for workflow in order)
    return {"steps_per_s": (second + third) / 2, "untimed_steps_per_s": (first + fourth) / 2}
