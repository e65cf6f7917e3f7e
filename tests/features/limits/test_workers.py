"""Limits across real workers and open transactions."""

import signal
from itertools import accumulate

import pytest
from django.db import OperationalError

from django_durable import Limit, cancel, db, get_run, lifecycle, retry, rewind, start, step, tick, workflow
from django_durable.features.limits import admission, ticket_sql
from django_durable.features.limits.models import LimitTicket
from django_durable.models import Checkpoint, Run
from tests.helpers.processes import Gate, eventually, in_thread, open_transaction
from tests.helpers.shorthand import marks

pytestmark = pytest.mark.django_db(transaction=True)
BOTH = pytest.mark.parametrize("name", ["step_behind_limit", "run_behind_limit"])


@pytest.fixture
def other_gate(tmp_path):
    return Gate(tmp_path / "other")


def stands_in_line(run):
    """And no worker has any more to say about that."""
    return LimitTicket.objects.filter(run=run.id, state="waiting", look_at=None).exists()


def test_two_workers_keep_a_limit_for_steps_in_and_out_of_branches(worker):
    worker(), worker()
    runs = [start("many_behind_limit", key) for key in "ab" * 6]
    assert [each.wait("60s").result for each in runs] == [11] * 12
    for key in "ab":
        at_once = list(accumulate(1 if each[0] == "+" else -1 for each in marks() if each.endswith(key)))
        assert len(at_once) == 2 * 6 * 6 and 1 < max(at_once) <= 3
    eventually(lambda: not LimitTicket.objects.exists())


@BOTH
def test_a_cancelled_run_keeps_its_slot_for_as_long_as_its_step_runs(worker, gate, other_gate, name):
    worker(durable={"LEASE": "1500ms"})
    first = start(name, gate.path)
    gate.reached(), other_gate.open()
    second = start(name, other_gate.path)
    eventually(lambda: stands_in_line(second))
    cancel(first.id)
    held = LimitTicket.objects.filter(run=first.id, state="taken")
    eventually(held.exclude(expires_at=None).exists)
    eventually(held.filter(look_at__gt=held.get().expires_at + 1_000_000).exists)
    assert not other_gate.arrivals
    gate.open()
    assert second.wait("30s").status == "completed"


@BOTH
def test_a_deleted_run_keeps_its_slot_for_as_long_as_its_step_runs(worker, gate, other_gate, name):
    worker(durable={"LEASE": "1s"})
    first = start(name, gate.path)
    gate.reached(), other_gate.open()
    second = start(name, other_gate.path)
    Run.objects.filter(pk=first.id).delete()
    eventually(LimitTicket.objects.filter(state="taken", expires_at__gt=db.now() + 2_100_000).exists)
    assert not other_gate.arrivals
    gate.open()
    assert second.wait("30s").status == "completed"


@BOTH
def test_a_step_keeps_its_slot_when_its_worker_has_claimed_the_same_run_id_again(worker, gate, other_gate, name):
    worker(durable={"LEASE": "1s"})
    first = start(name, gate.path)
    gate.reached(), other_gate.open()
    second = start(name, other_gate.path)
    Run.objects.filter(pk=first.id).delete()
    assert start("quick", run_id=first.id).wait("30s").status == "completed"
    renewed = LimitTicket.objects.filter(state="taken", expires_at__gt=db.now() + 2_100_000)
    eventually(lambda: other_gate.arrivals or renewed.exists())
    assert not other_gate.arrivals
    gate.open()
    assert second.wait("30s").status == "completed"


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_rewound_run_keeps_a_slot_until_its_former_step_returns(worker, gate, other_gate, is_cancelled):
    worker(durable={"LEASE": "1h"})
    first = start("run_behind_limit", gate.path)
    gate.reached(), other_gate.open()
    second = start("run_behind_limit", other_gate.path)
    eventually(lambda: stands_in_line(second))
    Run.objects.filter(pk=first.id).update(input=other_gate.path)
    if is_cancelled:
        cancel(first.id)
    rewind(first.id, to=1)
    eventually(lambda: stands_in_line(first) or get_run(first.id).has_ended)
    eventually(lambda: not LimitTicket.objects.filter(run=first.id, call="", state="taken").exists())
    eventually(lambda: not LimitTicket.objects.filter(look_at__lte=db.now()).exists())
    assert (stands_in_line(second), stands_in_line(first)) == (True, is_cancelled)
    gate.open()
    assert [first.wait("30s").status, second.wait("30s").status] == ["completed"] * 2
    eventually(lambda: not LimitTicket.objects.exists())


def test_a_cancel_that_is_slow_to_commit_does_not_use_up_the_slots_lease():
    seen = []

    @step(limit=Limit("slow cancel", concurrency=1))
    def push(run_id):
        # No renewal gets through while the cancel's transaction holds the row.
        LimitTicket.objects.update(expires_at=1)
        cancel(run_id), admission.admit_due()
        seen.extend(LimitTicket.objects.values_list("state", flat=True))

    start(workflow(name="job")(lambda ctx: ctx.step(push, ctx.run_id)))
    tick()
    assert seen == ["taken"]


@BOTH
def test_the_slot_of_a_cancelled_run_is_freed_when_its_worker_dies(worker, gate, other_gate, name, settings):
    settings.DURABLE = {**settings.DURABLE, "LEASE": "1s"}
    doomed, first = worker(durable={"LEASE": "1s"}), start(name, gate.path)
    gate.reached(), other_gate.open()
    second = start(name, other_gate.path)
    cancel(first.id), doomed.kill()
    eventually(lambda: (tick(), get_run(second.id).status == "completed")[1])


def test_a_run_keeps_its_turn_through_a_crash(worker, gate, other_gate):
    doomed, first = worker(durable={"LEASE": "1s"}), start("run_behind_limit", gate.path)
    gate.reached(), other_gate.open()
    second = start("run_behind_limit", other_gate.path)
    doomed.kill(), gate.open()
    eventually(lambda: (tick(), get_run(second.id).status == "completed")[1])
    assert Checkpoint.objects.get(run=first.id).ended_at < Checkpoint.objects.get(run=second.id).ended_at


def freeze_past_its_lease(frozen, run):
    """Meanwhile a worker that has no room for the run, or serves another queue, looks at its line."""
    frozen.send(signal.SIGSTOP)
    turn = LimitTicket.objects.filter(run=run.id)
    lapses_at = max(turn.get().expires_at, db.now() + 1_500_000)
    eventually(lambda: db.now() > lapses_at)
    admission.admit_due()
    frozen.send(signal.SIGCONT)


def test_a_run_that_outlives_a_freeze_frees_its_slot_at_its_end(postgres_only, worker, gate, other_gate):
    frozen, first = worker(durable={"LEASE": "1s"}), start("run_behind_limit", gate.path)
    gate.reached(), other_gate.open()
    second = start("run_behind_limit", other_gate.path)
    eventually(lambda: stands_in_line(second))
    freeze_past_its_lease(frozen, first)
    gate.open()
    assert [each.wait("20s").status for each in (first, second)] == ["completed"] * 2


def test_a_run_that_is_retried_the_moment_that_it_fails_goes_to_the_back_of_the_line():
    log = []

    @workflow(limit=Limit("retried at once", concurrency=1))
    def job(ctx, name: str):
        ctx.step(attempt, name)

    def attempt(name):
        log.append(name)
        assert len(log) > 1

    def try_again(run, **_):
        retry(run.id)

    start(job, "a"), start(job, "b")
    lifecycle.run_ended.connect(try_again)
    try:
        eventually(lambda: (tick(), len(log) == 3)[1])
    finally:
        lifecycle.run_ended.disconnect(try_again)
    assert log == ["a", "b", "a"]


def test_a_turn_that_the_database_would_not_take_back_is_not_used_twice(monkeypatch):
    attempts = []

    @step(limit=Limit("hourly", rate="1/h"), retries=1, backoff="0s")
    def push():
        attempts.append(1)
        raise ConnectionError

    def fail(**_):
        raise OperationalError("The connection was lost.")

    monkeypatch.setattr(ticket_sql, "leave", fail), monkeypatch.setattr(ticket_sql, "leave_when_unlocked", fail)
    run = start(workflow(name="job")(lambda ctx: ctx.step(push)))
    eventually(lambda: (tick(), get_run(run.id).status in ("suspended", "failed"))[1])
    assert len(attempts) == 1


def test_an_open_transaction_that_starts_a_run_holds_up_no_start_and_no_line(postgres_only, gate):
    gate.open()
    with open_transaction(lambda: start("run_behind_limit", gate.path)) as early:
        later = in_thread(start, "run_behind_limit", gate.path).result(20)
        tick()
        assert get_run(later.id).status == "completed"
    tick()
    assert get_run(early.id).status == "completed"


def test_a_line_whose_head_is_locked_goes_on_once_it_is_free(postgres_only, gate):
    gate.open()
    runs = [start("run_behind_limit", gate.path) for _ in range(2)]
    with open_transaction(Run.objects.filter(pk=runs[0].id).lock_unfinished):
        assert tick() == 0
    eventually(lambda: (tick(), not Run.objects.unfinished().exists())[1])
    assert get_run(runs[0].id).ended_at < get_run(runs[1].id).ended_at
