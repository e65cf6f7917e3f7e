"""`durable_worker --processes N`."""

import os
import signal
import sys

import pytest
from django.core.management import CommandError, call_command

from django_durable import get_run, start, stats
from django_durable.models import Run
from tests.helpers.processes import eventually

pytestmark = pytest.mark.django_db(transaction=True)


def pids():
    return {each["pid"] for each in stats()["workers"]}


def test_a_dead_worker_is_replaced_and_a_stop_lets_every_step_finish(worker, gate):
    supervisor = worker("--processes", "2", "--concurrency", "1")
    eventually(lambda: len(pids()) == 2)
    os.kill(victim := min(pids()), signal.SIGKILL)
    supervisor.says(f"Worker {victim} was killed by signal 9")
    runs = [start("gated", gate.path) for _ in range(2)]
    gate.reached(2)
    assert len(set(gate.arrivals) - {victim, supervisor.pid}) == 2

    supervisor.send(signal.SIGTERM)
    eventually(lambda: supervisor.output.count("is stopping") == 2)
    assert supervisor.popen.poll() is None
    gate.open()
    assert supervisor.wait() == 0
    assert [(get_run(run.id).status, run.checkpoints.count()) for run in runs] == [("pending", 2)] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a signal be aimed at a thread.")
def test_a_stop_is_heard_whichever_thread_the_kernel_gives_it_to(worker):
    supervisor = worker("--processes", "2")
    eventually(lambda: len(pids()) == 2)
    threads = {int(each) for each in os.listdir(f"/proc/{supervisor.pid}/task")}
    os.kill(min(threads - {supervisor.pid}), signal.SIGTERM)
    assert (supervisor.wait(), pids()) == (0, set())


def test_workers_stop_when_their_supervisor_is_killed(worker):
    supervisor = worker("--processes", "2")
    eventually(lambda: len(pids()) == 2)
    supervisor.send(signal.SIGKILL)
    eventually(lambda: not pids())


def test_once_ends_with_the_work_and_reports_a_worker_that_failed(spawn, gate):
    start("quick"), start("gated", gate.path)
    supervisor = spawn("durable_worker", "--processes", "2", "--once", "--concurrency", "1")
    gate.reached()
    eventually(Run.objects.filter(status="completed").exists)
    os.kill(gate.arrivals[0], signal.SIGKILL)
    assert (supervisor.wait(), "A worker failed" in supervisor.output) == (1, True)


@pytest.mark.parametrize(("count", "message"), [("0", "1 or more"), ("257", "limit of 256"), ("2", "call_command")])
def test_a_bad_count_is_refused(count, message):
    with pytest.raises(CommandError, match=message):
        call_command("durable_worker", "--processes", count)
