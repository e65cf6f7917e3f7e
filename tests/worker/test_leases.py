"""Workers that die, pause or are slow."""

import signal
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from django.core.management import call_command

from django_durable import get_run, retry, start, tick, workflow
from django_durable.engine import execution
from django_durable.models import Run
from django_durable.runs import claims
from tests.helpers.processes import PATIENCE, eventually, in_thread, open_transaction
from tests.helpers.shorthand import marks

pytestmark = pytest.mark.django_db(transaction=True)

SOON = "45s"
SHORT = {"LEASE": "1500ms", "POLL_INTERVAL": "100ms"}


def expire_leases():
    Run.objects.filter(status="running").update(due_at=0)


def test_killed_workers_run_is_taken_over_when_its_lease_ends(worker, gate):
    first, run = worker(durable=SHORT), start("gated", gate.path)
    gate.reached()
    # It would not poll again in time: it has to know when the lease ends.
    second = worker("--poll-interval", "1h", durable=SHORT)
    first.kill()
    gate.open()
    assert run.wait(SOON).result == second.pid
    assert marks() == ["before", "after"]


@pytest.mark.parametrize("name", ["gated", "gated_between_steps"])
def test_paused_worker_writes_nothing_more_and_starts_no_step(worker, gate, name):
    zombie, run = worker(), start(name, gate.path)
    gate.reached()
    zombie.send(signal.SIGSTOP)
    expire_leases()
    heir = worker()
    gate.open(only_for=heir)
    result = run.wait(SOON).result
    gate.open()
    zombie.send(signal.SIGCONT)
    zombie.says("discarded")
    assert marks() == ["before", "after"]
    assert get_run(run.id).result == result
    assert zombie.pid not in [checkpoint.result for checkpoint in run.checkpoints.all()]


def test_paused_workers_atomic_step_rolls_back(postgres_only, worker, gate):
    zombie, run = worker(), start("gated_atomic", gate.path)
    gate.reached()
    zombie.send(signal.SIGSTOP)
    expire_leases()
    heir = worker()
    gate.reached(2)
    # The zombie goes first, while the run is still unfinished under another lease.
    gate.open(only_for=zombie)
    zombie.send(signal.SIGCONT)
    zombie.says("discarded")
    gate.open()
    assert run.wait(SOON).result == heir.pid
    assert marks() == [f"atomic by {heir.pid}"]


def test_step_that_takes_three_leases_runs_once(worker, gate):
    worker(durable=SHORT), worker(durable=SHORT)
    # On SQLite the atomic step holds the only write lock, so that neither worker's heartbeat gets through.
    runs = [start("gated", gate.path)]
    gate.reached()
    runs.append(start("gated_atomic", gate.path))
    gate.reached(2)
    time.sleep(3 * 1.5)
    gate.open()
    assert [run.wait(SOON).status for run in runs] == ["completed"] * 2
    assert len(gate.arrivals) == 2


def test_tick_keeps_its_lease_through_a_long_step(settings, gate):
    settings.DURABLE = {"LEASE": "600ms"}
    run = start("gated", gate.path)
    ticking = in_thread(tick)
    gate.reached()
    first_expiry = get_run(run.id).due_at
    eventually(lambda: get_run(run.id).due_at > first_expiry)
    gate.open()
    assert ticking.result(PATIENCE) == 1


def test_run_that_kills_its_worker_is_blocked_and_its_neighbours_finish(spawn, gate):
    poison, neighbours = start("poison", gate.path), [start("slow") for _ in range(2)]

    def restart_the_worker():
        spawn("durable_worker", "--once").wait()
        Run.objects.filter(status__in=["running", "pending"]).update(due_at=0)
        return not Run.objects.filter(due_at__isnull=False).exists()

    eventually(restart_the_worker, patience=150)
    assert [get_run(run.id).status for run in (poison, *neighbours)] == ["blocked", "completed", "completed"]
    assert "died 5 times" in get_run(poison.id).error and "GIL" in get_run(poison.id).error
    gate.open()
    assert retry(poison.id)
    tick()
    assert get_run(poison.id).status == "completed"


def test_run_that_wakes_500_times_is_not_taken_for_poison(durable):
    run = start("wakes_often", 500)
    assert durable.advance("1s") == 501
    assert get_run(run.id).status == "completed"


def test_crashes_with_progress_between_them_do_not_add_up():
    crashed = set()

    def crash_once(number):
        if number not in crashed:
            crashed.add(number)
            raise KeyboardInterrupt

    @workflow
    def unlucky(ctx):
        for number in range(8):
            ctx.step(crash_once, number)

    run = start(unlucky)
    for _ in range(8):
        with pytest.raises(KeyboardInterrupt):
            tick()
    tick()
    assert get_run(run.id).status == "completed"


def test_worker_outlives_a_step_that_raises_a_base_exception():
    wild, tame = start("raises_base_exception"), start("quick")
    call_command("durable_worker", "--once")
    assert [get_run(run.id).status for run in (wild, tame)] == ["blocked", "completed"]


def test_run_that_crashes_does_not_wait_for_its_own_earlier_pass(monkeypatch, caplog):
    run, run_pass = start("raises_base_exception"), execution.run_pass

    def slow_to_leave(*arguments):
        try:
            return run_pass(*arguments)
        finally:
            eventually(lambda: get_run(run.id).status == "blocked" or "waits its turn" in caplog.text)

    monkeypatch.setattr(execution, "run_pass", slow_to_leave)
    call_command("durable_worker", "--once", "--poll-interval", "10ms")
    assert get_run(run.id).status == "blocked"


def test_a_heartbeat_does_not_renew_a_lease_that_an_interrupted_pass_gave_up():
    run = start("quick")
    (claim,) = claims.poll(1).claims
    claims.expire(claim.lease)
    claims.renew([claim.lease])
    assert tick() == 1
    assert get_run(run.id).status == "completed"


def test_a_lease_is_given_up_although_a_heartbeat_had_its_row_locked(postgres_only, monkeypatch):
    run = start("quick")
    (claim,) = claims.poll(1).claims
    with ExitStack() as heartbeat, monkeypatch.context() as patch:
        heartbeat.enter_context(open_transaction(lambda: claims.renew([claim.lease])))
        patch.setattr(claims, "time", SimpleNamespace(sleep=lambda seconds: heartbeat.close()))
        claims.expire(claim.lease)
    assert tick() == 1
    assert get_run(run.id).status == "completed"


@pytest.mark.parametrize(("crashes", "together"), [(2, 8), (3, 4), (4, 1)])
def test_runs_that_were_in_crashes_are_narrowed_down_by_halves(worker, gate, crashes, together):
    runs = [start("acts_then_queries", gate.path) for _ in range(8)]
    Run.objects.update(crashes=crashes)
    process = worker()
    gate.reached(together)
    # Each of the others has been looked at twice.
    eventually(lambda: process.output.count("waits its turn") >= 2 * (8 - together))
    assert len(gate.arrivals) == together
    gate.open()
    assert {run.wait(SOON).status for run in runs} == {"completed"}
