"""Branches in real workers, where their steps overlap."""

import signal as signals
from pathlib import Path

import pytest
from django.db import connection

from django_durable import cancel, get_run, signal, start, tick
from django_durable.models import Run
from tests.helpers.processes import eventually
from tests.helpers.shorthand import marks

pytestmark = pytest.mark.django_db(transaction=True)

SOON = "45s"


@pytest.mark.parametrize(
    ("name", "kind"), [("abreast", "plain"), ("abreast", "timed"), ("abreast", "atomic"), ("abreast_async", "plain")]
)
def test_steps_overlap_up_to_the_workers_concurrency(worker, gate, name, kind):
    process, run = worker("--concurrency", "3"), start(name, {"gate": gate.path, "count": 5, "kind": kind})
    # SQLite has one writer at a time.
    together = 1 if kind == "atomic" and connection.vendor == "sqlite" else 3
    gate.reached(together)
    assert len(gate.arrivals) == together
    gate.open()
    assert run.wait(SOON).result == [process.pid] * 5
    assert (len(gate.arrivals), len(marks())) == (5, 5 if kind == "atomic" else 0)


def test_slots_that_other_runs_free_go_to_waiting_branches(worker, gate, tmp_path):
    worker("--concurrency", "2")
    other = type(gate)(tmp_path / "other")
    start("gated", other.path)
    other.reached()
    run = start("abreast", {"gate": gate.path, "count": 2, "kind": "plain"})
    gate.reached()
    other.open()
    gate.reached(2)
    gate.open()
    assert run.wait(SOON).status == start("quick").wait(SOON).status == "completed"


def test_a_more_urgent_run_gets_the_next_slot_that_branches_free(worker):
    worker("--concurrency", "3")
    bulk = start("many_short_steps")
    eventually(lambda: bulk.checkpoints.count() > 1)
    assert start("quick", priority=1).wait(SOON).status == "completed"
    assert bulk.checkpoints.count() < 800


def test_a_timer_and_a_signal_are_acted_on_while_another_branchs_step_runs(worker, gate):
    worker()
    run = start("beside_a_step", gate.path)
    eventually(lambda: marks() == ["timer"])
    signal("t", "signal")
    eventually(lambda: marks() == ["timer", "signal"])
    gate.open()
    assert run.wait(SOON).status == "completed"


@pytest.mark.parametrize("how", ["race", "race and crash", "cancel"])
def test_a_step_in_flight_returns_its_outcome_so_that_it_can_be_undone(worker, gate, how):
    process, run = worker(), start("books_in_a_race", gate.path)
    gate.reached()
    if how == "cancel":
        cancel(run.id, compensate=True)
    else:
        signal("stop")
        eventually(run.checkpoints.filter(status="completed").exists)
    if how == "race and crash":
        process.kill()
        Run.objects.update(due_at=0)
        worker()
    gate.open()
    assert (run.wait(SOON).status, marks()) == (
        ("cancelled", ["undone"]) if how == "cancel" else ("failed", ["unlocked", "undone"])
    )


def test_stopping_records_every_step_in_flight_and_starts_no_other(worker, gate):
    process, run = worker("--concurrency", "3"), start("abreast", {"gate": gate.path, "count": 5, "kind": "plain"})
    gate.reached(3)
    process.send(signals.SIGTERM)
    process.says("stopping")
    gate.open()
    assert (process.wait(), get_run(run.id).status, run.checkpoints.count()) == (0, "pending", 3)
    tick()
    assert (run.wait(0).result.count(process.pid), len(gate.arrivals)) == (3, 5)


@pytest.mark.parametrize("fn", ["listens", "polls"])
@pytest.mark.parametrize("how", ["branch", "run", "run with compensation", "branched run with compensation"])
def test_a_cancellable_step_is_cancelled_with_its_branch_or_its_run(worker, gate, fn, how):
    worker()
    run = start("cancellable", {"gate": gate.path, "step": fn, "races": how.startswith("branch")})
    gate.reached()
    signal("stop") if how == "branch" else cancel(run.id, compensate=how != "run")
    eventually(Path(gate.path).exists)
    assert (run.wait(SOON).status, run.result) == (("completed", "stop") if how == "branch" else ("cancelled", None))
    assert marks() == ["undone"] * ("compensation" in how)


def test_async_steps_can_keep_a_connection_from_one_run_to_the_next(worker):
    worker()
    assert [start("keeps_alive").wait(SOON).result for _ in range(2)] == ["hello\n"] * 2


def test_a_step_that_blocks_the_loop_is_named_and_delays_no_sync_step(worker, gate):
    process, run = worker(), start("blocks_the_loop", gate.path)
    process.says("The async step 'careless' blocks the event loop")
    assert start("quick").wait(SOON).status == "completed"
    gate.open()
    assert run.wait(SOON).status == "completed"
