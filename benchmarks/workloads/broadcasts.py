"""What a broadcast costs its sender, and how long a worker takes to hand it out."""

import statistics
import time

from django.apps import apps
from django.db import connection

import django_durable
from benchmarks.checks import expect
from benchmarks.results import Figures
from benchmarks.systems.durable import Durable

SUBSCRIBERS = 100_000
SENDS = 200


def subscribe(system: Durable, topic: str, count: int) -> None:
    """One run subscribes and waits. The others are copies of its run and its subscription."""
    model = apps.get_model("django_durable", "Subscriber")
    run = django_durable.start("subscriber", topic)
    django_durable.tick()
    run, own = system.runs().values().get(pk=run.pk), model.objects.values().get(topic=topic)
    ids, run_model = [f"{topic}:{index}" for index in range(1, count)], system.runs().model
    run_model.objects.bulk_create([run_model(**{**run, "id": each}) for each in ids], batch_size=2000)
    copies = [model(**{**own, "token": f"{own['token']}:{each}", "run_id": each}) for each in ids]
    model.objects.bulk_create(copies, batch_size=2000)
    expect(model.objects.filter(topic=topic).count(), count, "subscribers")


def send(topic: str) -> float:
    began = time.perf_counter()
    expect(django_durable.broadcast(topic, 1), True, "a broadcast's result")
    return (time.perf_counter() - began) * 1e6


def broadcast(system: Durable) -> Figures:
    count, signals = system.sized(SUBSCRIBERS), apps.get_model("django_durable", "BufferedSignal").objects
    subscribe(system, "one", 1)
    subscribe(system, "many", count)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")
    send("many")
    began = time.perf_counter()
    django_durable.tick()
    seconds = time.perf_counter() - began
    # The one real run has taken its copy.
    expect(signals.count(), count - 1, "copies")
    # By turns, so that a machine that is getting faster or slower favours neither.
    one, many = zip(*[(send("one"), send("many")) for _ in range(SENDS)], strict=True)
    return {"send_us": statistics.median(many), "one_send_us": statistics.median(one), "hand_out_seconds": seconds}
