"""Steps on a real `qcluster`, with the ORM broker and with Redis."""

import os
import signal
from functools import partial

import pytest
from django.conf import settings
from django.core.management import call_command
from django_q.models import OrmQ

import django_durable
from django_durable import cancel, get_run, start, step, tick, workflow
from django_durable.worker.cluster import run_step
from tests.app.flows.composition import remote
from tests.app.models import Mark
from tests.helpers.processes import eventually

SOON = "45s"
SHORT_LEASE = {"LEASE": "1s"}


@pytest.fixture
def qcluster(spawn):
    def run(workers=1, config=settings.Q_CLUSTER, **options):
        config = {**config, "workers": workers, "poll": 0.05, "log_level": "INFO"}
        return spawn("qcluster", settings={"Q_CLUSTER": config}, **options).says("running.")

    return run


def test_a_step_runs_on_the_cluster_with_retries_and_the_run_goes_on_in_a_worker(worker, qcluster):
    process = worker()
    run = start("delegates", {"failures": 1})
    eventually(OrmQ.objects.exists)
    assert (get_run(run.id).status, get_run(run.id).lease) == ("suspended", None)
    qcluster()
    result = run.wait(SOON).result
    assert (result["attempt"], result["run"], result["then"]) == (2, run.id, process.pid)
    assert result["pid"] != process.pid and Mark.objects.count() == 1


def test_a_cluster_worker_that_is_killed_mid_step_is_replaced(worker, qcluster, gate):
    worker(durable=SHORT_LEASE), qcluster(durable=SHORT_LEASE)
    run = start("delegates", {"gate": gate.path})
    gate.reached()
    os.kill(gate.arrivals[0], signal.SIGKILL)
    gate.reached(2)
    gate.open()
    assert (run.wait(SOON).result["pid"], run.result["attempt"], Mark.objects.count()) == (gate.arrivals[1], 1, 1)


def test_a_task_that_is_delivered_twice_runs_once(qcluster, gate):
    run = start("delegates", {"gate": gate.path})
    tick()
    task = OrmQ.objects.get()
    for _ in range(3):
        OrmQ.objects.create(key=task.key, payload=task.payload, lock=task.lock)
    qcluster(workers=2)
    gate.reached()
    gate.open()
    eventually(lambda: not OrmQ.objects.exists())
    tick()
    assert (run.wait(0).status, len(gate.arrivals), Mark.objects.count()) == ("completed", 1, 1)


def test_a_task_that_is_lost_is_sent_again(worker, qcluster):
    worker(durable=SHORT_LEASE)
    run = start("delegates", {})
    eventually(lambda: OrmQ.objects.all().delete()[0])
    qcluster()
    assert run.wait(SOON).status == "completed"


def test_a_cancel_while_the_task_is_queued_runs_nothing(qcluster):
    run = start("delegates", {})
    tick()
    assert OrmQ.objects.count() == 1 and cancel(run.id)
    qcluster()
    eventually(lambda: not OrmQ.objects.exists())
    assert (run.wait(0).status, Mark.objects.count()) == ("cancelled", 0)


def test_a_timeout_holds_on_the_cluster(worker, qcluster, gate):
    worker(), qcluster()
    assert "TimeoutError" in start("delegates_briefly", gate.path).wait(SOON).error


def test_the_clusters_own_timeout_counts_as_a_death_and_five_block_the_run(worker, qcluster, gate):
    worker(), qcluster(config={**settings.Q_CLUSTER, "timeout": 1, "guard_cycle": 0.1})
    run = start("delegates", {"gate": gate.path}).wait("90s")
    assert (run.status, len(gate.arrivals), 'Q_CLUSTER["timeout"]' in run.error) == ("blocked", 5, True)
    assert run.checkpoints.get().attempts == 0


def test_passes_that_a_cluster_drops_are_counted(postgres_only, worker, qcluster, gate):
    worker(), qcluster(), gate.open()
    assert (start("sickens_a_cluster", gate.path).wait(SOON).status, len(gate.arrivals)) == ("failed", 4)


def test_cluster_steps_work_in_branches(worker, qcluster):
    process = worker()
    qcluster()
    first, second, here = start("delegates_abreast").wait(SOON).result
    assert (first["attempt"], second["attempt"], here, Mark.objects.count()) == (1, 2, process.pid, 2)
    assert process.pid not in (first["pid"], second["pid"])
    assert first["is new"] and second["is new"]


def test_a_step_whose_cluster_died_is_finished_even_if_its_branch_loses(transactional_db):
    calls = []

    @step(cluster="reports")
    def book():
        calls.append(1)
        if len(calls) == 1:
            raise KeyboardInterrupt

    @workflow
    def races(ctx):
        return ctx.race({"stop": partial(ctx.wait_for_signal, "stop"), "book": partial(ctx.step, book)})[0]

    run = start(races)
    tick()
    sent = run.checkpoints.get(name="book")
    with pytest.raises(KeyboardInterrupt):
        run_step(run.id, sent.position, sent.token)
    django_durable.signal("stop")
    tick()
    run_step(run.id, sent.position, sent.token)
    tick()
    assert (run.wait(0).result, len(calls), run.checkpoints.get(name="book").status) == ("stop", 2, "completed")


def test_the_test_kit_and_check_need_no_cluster(durable):
    run = start("delegates", {"failures": 1})
    durable.drain()
    call_command("durable", "check")
    durable.advance("1s")
    assert (run.wait().result["pid"], OrmQ.objects.count()) == (os.getpid(), 0)


def test_its_arguments_must_be_storable(durable):
    run = start(workflow(name="job")(lambda ctx: ctx.step(remote, Mark(), 0)))
    assert 'PayloadError: An argument of step "remote"' in run.wait().error


def test_it_works_on_redis_too(worker, qcluster, gate, redis_server):
    config = {"name": "reports", "redis": f"{redis_server}/3", "timeout": 60, "retry": 120}
    worker(durable=SHORT_LEASE, settings={"Q_CLUSTER": config}), qcluster(config=config, durable=SHORT_LEASE)
    run = start("delegates", {"gate": gate.path})
    gate.reached()
    os.kill(gate.arrivals[0], signal.SIGKILL)
    gate.open()
    assert (run.wait(SOON).status, Mark.objects.count(), OrmQ.objects.count()) == ("completed", 1, 0)
