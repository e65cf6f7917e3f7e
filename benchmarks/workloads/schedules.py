"""What schedules cost a worker that has none to fire."""

from datetime import timedelta

from django.apps import apps
from django.db import connection

import django_durable
from benchmarks.checks import expect
from benchmarks.results import Figures
from benchmarks.systems.durable import Durable
from benchmarks.workloads.growth import idle_poll_microseconds

SCHEDULES = 100_000


def fill(system: Durable) -> None:
    """Half are yet to come. The others are due, but of a workflow that the worker has no code for."""
    model, first = apps.get_model("django_durable", "Schedule"), django_durable.schedule("0", "nap", 0, every="1d")
    kinds = [("nap", first.next_at), ("elsewhere", first.next_at - timedelta(days=3))]
    rows = []
    for index in range(1, system.sized(SCHEDULES)):
        workflow, moment = kinds[index % 2]
        next_at = moment + timedelta(seconds=index)
        rows.append(model(id=str(index), workflow=workflow, input=0, every=first.every, next_at=next_at))
    model.objects.bulk_create(rows, batch_size=2000)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE durable_timetable")
    expect(model.objects.count(), system.sized(SCHEDULES), "schedules")


def idle_poll(system: Durable) -> Figures:
    # Before and after, so that a machine that is getting faster or slower favours neither.
    before = idle_poll_microseconds(system)
    fill(system)
    full = idle_poll_microseconds(system)
    expect(system.runs(workflow__in=["nap", "elsewhere"]).count(), 0, "runs started by schedules")
    system.empty()
    return {"poll_us": full, "empty_poll_us": (before + idle_poll_microseconds(system)) / 2}
