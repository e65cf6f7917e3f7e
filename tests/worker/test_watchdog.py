"""Workflow code that never returns blocks its run, naming the line. Other runs go on, and the worker can stop."""

import re
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from django_durable import get_run, start, workflow
from django_durable.models import Run
from django_durable.worker import watchdog
from tests.app.flows import stuck
from tests.helpers.processes import PATIENCE, eventually
from tests.helpers.shorthand import marks
from tests.worker.helpers import running

pytestmark = pytest.mark.django_db(transaction=True)

SHORT = {"TEST_STUCK_SECONDS": "2"}
LONG = {"TEST_STUCK_SECONDS": "600"}


def test_stuck_runs_are_blocked_and_others_go_on(worker):
    names = ["stuck_in_a_loop", "stuck_in_a_task", *["stuck_unforeseen"] * 3, *["stuck_in_own_thread"] * 3]
    runs = [start(name) for name in names]
    process = worker("--concurrency", "2", env=SHORT)
    assert start("quick", "beside").wait("45s").status == "completed"
    eventually(lambda: Run.objects.filter(status="blocked").count() == len(runs))
    lines = Path(stuck.__file__).read_text().splitlines()
    for run in runs:
        line = re.match(r"\S*stuck\.py:(\d+) has run for 2 s outside any step", get_run(run.id).error)[1]
        assert lines[int(line) - 1].endswith(" here")

    def is_idle():
        return psutil.Process(process.pid).cpu_percent(interval=0.3) < 15

    eventually(is_idle)
    process.send(signal.SIGTERM)
    assert process.wait() == 0


@pytest.mark.parametrize("name", ["stuck_unforeseen", "stuck_in_own_thread", "stuck_in_a_loop"])
def test_a_stop_hands_a_stuck_run_back(worker, name):
    process, run = worker(env=LONG), start(name)
    process.says(f"{run.id!r} started")
    if name == "stuck_in_a_loop":
        process.says("step 'abs' completed")
    process.send(signal.SIGTERM)
    assert (process.wait(), get_run(run.id).status) == (0, "pending")


def test_steps_in_flight_beside_a_stuck_run_are_recorded_and_do_not_run_again(worker, gate):
    process = worker(env=LONG)
    runs = [stuck.bystander.start(gate.path, branches) for branches in (0, 3)]
    gate.reached(4)
    process.says(f"{start('stuck_unforeseen').id!r} started")
    gate.open()
    assert [run.wait("45s").result for run in runs] == [0, 3]
    assert (len(gate.arrivals), marks()) == (4, ["once"] * 4)
    assert "another run's code has taken its thread" in process.output and "ERROR" not in process.output


def test_slow_code_that_ends_harms_nobody(monkeypatch):
    monkeypatch.setattr(watchdog, "_STUCK_SECONDS", 0.1)
    hidden, ran = {"entered": threading.Event(), "release": threading.Event()}, []

    @workflow
    def dawdles(ctx):
        hidden["entered"].set(), hidden["release"].wait(PATIENCE)
        return ctx.step(abs, -2)

    def outlast():
        ran.append(1)
        return hidden["entered"].wait(PATIENCE)

    usual_interval = sys.getswitchinterval()
    beside = start(workflow(name="beside")(lambda ctx: ctx.step(outlast)))
    with running(2) as worker:
        eventually(lambda: ran)
        run = start(dawdles)
        assert beside.wait("45s").result is True
        eventually(lambda: sys.getswitchinterval() < usual_interval)
        hidden["release"].set()
        assert run.wait("45s").result == 2
        eventually(lambda: sys.getswitchinterval() == usual_interval)
        eventually(lambda: not any(each.members for each in worker._placement.shared_threads.all))
    assert ran == [1] and worker.capacity.steps.used == 0


def test_a_run_of_an_older_format_is_reported_and_not_blocked(worker):
    run = start("stuck_unforeseen")
    Run.objects.update(format=2)
    worker(env=SHORT).says("is stuck: ")
    assert get_run(run.id).status == "running"


def test_the_frames_of_a_busy_thread_can_be_read():
    done = []

    def recurse(depth):
        return recurse(depth - 1) if depth else time.sleep(0)

    def work():
        while not done:
            recurse(20)

    (thread := threading.Thread(target=work)).start()
    try:
        names = {each.f_code.co_name for _ in range(3000) for each in watchdog._stack_of(thread.ident)}
    finally:
        done.append(1), thread.join()
    assert {"recurse", "work"} <= names and watchdog._stack_of(thread.ident) == []
