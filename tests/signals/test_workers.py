"""Broadcasts, saves and restarts under real workers, whose passes share commits and whose routers compete."""

import pytest

from django_durable import broadcast, signal_with_start, start
from django_durable.models import BufferedSignal, Run
from tests.app.models import Mark
from tests.helpers.processes import PATIENCE, eventually, in_thread

pytestmark = pytest.mark.django_db(transaction=True)
COUNT = 10


def test_two_workers_lose_and_repeat_nothing(worker, settings):
    settings.DURABLE = {**settings.DURABLE, "WATCH": ["app.Mark"]}
    workers = [worker(durable={"WATCH": ["app.Mark"]}) for _ in range(2)]
    readers = [start("hears", "news") for _ in range(COUNT)]
    eventually(lambda: Run.objects.filter(status="suspended").count() == COUNT)

    def send(name):
        for number in range(COUNT):
            row = Mark.objects.create()
            start("watches", row.pk)
            broadcast("news", [name, number])
            signal_with_start("takes_one", run_id="r", token="r", payload=f"{name}{number}", restart=True)
            row.key = "paid"
            row.save()

    for sender in [in_thread(send, name) for name in "ab"]:
        sender.result(PATIENCE)
    broadcast("news", "stop")
    eventually(lambda: not (BufferedSignal.objects.exists() or Run.objects.exclude(status="completed").exists()))

    heard, *others = (run.wait().result for run in readers)
    assert others == [heard] * (COUNT - 1)
    for name in "ab":
        assert [number for sender, number in heard if sender == name] == list(range(COUNT))
        taken = Mark.objects.filter(key__startswith=name).order_by("pk").values_list("key", flat=True)
        assert list(taken) == [f"{name}{number}" for number in range(COUNT)]
    assert [each.output for each in workers if "deadlock" in each.output or "Traceback" in each.output] == []
