"""Nothing that one run's code does to its thread, context, connection or process reaches another run or the worker."""

import os
import signal
import threading
from pathlib import Path

import psutil
import pytest
from django.db import connection
from django.utils import timezone, translation

from django_durable import bounds, get_run, start, step, tick, workflow
from django_durable.models import Run
from django_durable.worker.thread_local_check import ThreadLocalCheck
from tests.app.flows import neighbours
from tests.app.flows.neighbours import ask, context_seen, session_seen
from tests.app.models import Mark
from tests.helpers.processes import eventually, in_thread

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

SOON = "45s"
KINDS = pytest.mark.parametrize("options", [{}, {"timeout": "40s"}, {"atomic": True}], ids=str)


def result_of(name, input):
    run = start(name, input).wait(SOON)
    assert run.status == "completed", run.error
    return run.result


def upset_then_look(options):
    before = result_of("looks", options)
    for steps in (["become"], ["become_in_session"], ["become_in_thread"]):
        result_of("upsets", {"options": options, "steps": steps})
        assert result_of("looks", options) == before, steps
    return before


@KINDS
def test_each_pass_starts_as_the_worker_did(worker, options):
    process = worker("--concurrency", "1")
    assert upset_then_look(options)[0] == [None, "en-us", "UTC", 28]
    assert "WARNING" not in process.output


def test_what_the_project_sets_on_each_connection_still_holds(postgres_only, worker):
    worker("--concurrency", "1", env={"TEST_ON_CONNECT": "SET search_path TO site, public; SET app.site = 'shop'"})
    assert upset_then_look({})[1] == ["site, public", None, "shop", "UTC"]


def test_djangos_pool_hands_on_no_session(psycopg3_only, worker):
    pooled = {"CONN_MAX_AGE": 0, "OPTIONS": {"pool": {"min_size": 1, "max_size": 1}}}
    worker(database=pooled, settings={"SILENCED_SYSTEM_CHECKS": ["django_durable.E008"]})
    assert upset_then_look({})[1][-1] == "UTC"


@KINDS
def test_a_runs_later_steps_keep_the_session_that_the_engine_does_not_see(postgres_only, worker, options):
    worker()
    seen = result_of("upsets", {"options": options, "steps": ["become_in_session"]})
    assert seen == ["acme", "acme", None, "Asia/Tokyo"]


@KINDS
@pytest.mark.parametrize("in_kit", [False, True])
def test_tick_and_the_kit_leave_the_callers_context_and_settings_as_they_were(request, options, in_kit):
    if in_kit:
        request.getfixturevalue("durable")
    with translation.override("fr"):
        before = context_seen(), session_seen()
        run = start("upsets", {"options": options, "steps": ["become", "become_in_session"]})
        assert tick() == 1
        assert (get_run(run.id).status, context_seen(), session_seen()) == ("completed", *before)


def test_a_thread_is_used_again_only_if_nothing_was_left_in_it():
    def look(work):
        residue = ThreadLocalCheck()
        work()
        return residue.is_found()

    unused = threading.local()
    works = [
        lambda: repr([[]]),
        lambda: setattr(unused, "tenant", 1),
        lambda: vars(threading.current_thread()).update(a=1),
    ]
    assert [in_thread(look, each).result() for each in works] == [False, True, True]


@pytest.mark.parametrize("timeout", [None, "40s"])
def test_a_step_has_the_workflows_context_with_a_timeout_as_without(timeout):
    @workflow
    def localised(ctx):
        neighbours.tenant.set("acme")
        with translation.override("de"), timezone.override("Asia/Tokyo"):
            return ctx.step(step(timeout=timeout)(context_seen))

    run = start(localised)
    tick()
    assert get_run(run.id).result == ["acme", "de", "Asia/Tokyo", 28]


def sessions():
    return ask("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")


@pytest.mark.parametrize("how", ["sleeps", "queries"])
def test_abandoned_attempts_are_capped_and_reported_and_hold_no_connection(worker, how):
    if how == "queries" and connection.vendor != "postgresql":
        pytest.skip("about PostgreSQL alone")
    process = worker()
    for _ in range(40):
        start("hangs", how)
    process.says("its thread is abandoned")
    if how == "sleeps":
        eventually(Run.objects.filter(status="blocked", error__contains="restart the worker").exists)
    else:
        # Their queries are cancelled, so their threads end.
        eventually(lambda: not Run.objects.exclude(status="failed").exists())
    assert start("quick").wait(SOON).status == "completed"
    eventually(lambda: psutil.Process(process.pid).num_threads() <= bounds.ABANDONED_ATTEMPTS + 3 * 8 + 3)
    if connection.vendor == "postgresql":
        eventually(lambda: sessions() <= 8 + 2 + 1)
    process.send(signal.SIGTERM)
    assert process.wait() == 0


@pytest.mark.parametrize("how", ["sleeps", "executor"])
def test_a_coroutine_that_overruns_is_cancelled_and_the_worker_can_exit(worker, gate, how):
    process = worker()
    assert "TimeoutError" in start("hangs_async", [how, gate.path]).wait(SOON).error
    assert Path(gate.path).exists()
    assert ("abandoned" in process.output) == (how == "executor")
    if connection.vendor == "postgresql":
        eventually(lambda: sessions() <= 1 + 2 + 1)
    process.send(signal.SIGTERM)
    assert process.wait() == 0


@pytest.mark.parametrize("in_worker", [False, True])
def test_an_atomic_attempt_that_overruns_is_rolled_back_at_once_and_can_write_no_more(worker, gate, in_worker):
    run = start("overruns", gate.path)
    worker() if in_worker else tick()
    assert run.wait(SOON).status == "completed"
    gate.open()
    refusal = Path(f"{gate.path}.refused")
    eventually(lambda: refusal.exists() and refusal.read_text())
    assert list(Mark.objects.values_list("key", flat=True)) == ["went on"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_that_reaches_a_steps_processes_hands_the_run_back(worker, gate, number):
    process, run = worker(), start("runs_a_program", gate.path)
    gate.reached()
    os.killpg(process.pid, number)
    assert process.wait() == 0
    assert (get_run(run.id).status, run.checkpoints.count()) == ("pending", 0)
    gate.open()
    tick()
    assert get_run(run.id).result == 1


def test_a_steps_forked_children_end_on_sigterm(worker):
    process = worker()
    assert result_of("forks", None) == "left"
    assert "stopping" not in process.output


def test_a_long_step_is_logged_by_name(worker, gate):
    process, run = worker(durable={"LEASE": "1s"}), start("gated", gate.path)
    process.says(f"gated {run.id!r} has been in step 'pass_gate' for")


def test_a_step_that_holds_the_gil_is_named_and_is_not_taken_over_by_its_own_worker(worker):
    process = worker(durable={"LEASE": "1s", "POLL_INTERVAL": "50ms"})
    result_of("holds_the_gil", None)
    process.says("Steps under way: 'crunch'. Unless the host stalled, one of them holds Python's GIL")
    assert "taken over" not in process.output


def test_a_run_that_is_claimed_before_the_first_heartbeat_does_not_make_it_late(postgres_only, worker, gate):
    run = start("quick", "first")
    process = worker(durable={"LEASE": "3m"}, env={"TEST_WRITERS_GATE": gate.path})
    gate.reached()
    process.says(f"{run.id!r} started")
    gate.open()
    process.says(f"{run.id!r} completed")
    assert "heartbeat" not in process.output


def test_a_history_is_limited_in_bytes_and_its_memory_comes_back(worker):
    process = psutil.Process(worker().pid)
    result_of("quick", "warm")
    idle = process.memory_info().rss
    run = start("hoards").wait("150s")
    assert (run.status, "limit of 128 MiB" in run.error, run.checkpoints.count()) == ("blocked", True, 68)
    # This pass reads it all.
    Run.objects.filter(pk=run.id).update(due_at=0)
    eventually(lambda: get_run(run.id).failed_passes == 2)
    eventually(lambda: process.memory_info().rss < idle + 40 * 2**20)


def test_a_run_of_the_first_format_has_no_limit_in_bytes(monkeypatch):
    monkeypatch.setattr(bounds, "HISTORY_BYTES", 10)
    job = workflow(name="job")(lambda ctx: [ctx.step(str, "x" * 20) for _ in range(2)])
    old, new = start(job), start(job)
    Run.objects.filter(pk=old.id).update(format=1)
    tick()
    assert [get_run(run.id).status for run in (old, new)] == ["completed", "blocked"]
