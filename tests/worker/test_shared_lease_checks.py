"""When one step must check its lease, the same statement checks those of the steps that wait for a slot."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from django_durable import cancel, pause, start, workflow
from django_durable.models import Run
from django_durable.runs import claims, run_sql
from django_durable.runs.leases import Claim
from django_durable.worker import writer
from django_durable.worker.main import WorkerProcess
from django_durable.worker.slots import Share
from tests.helpers.races import at_statement

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def worker(monkeypatch):
    """A worker with a stopped clock. `first` has the only slot, three runs wait for it, and all leases need a check."""
    clock = SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    for name in ("first", "second", "third", "fourth"):
        start(workflow(name=name)(lambda ctx: None), run_id=name)
    process = WorkerProcess(concurrency=1, poll_interval=1)
    own_writer, slots = process._writer, process.capacity.steps
    claimed = {claim.run.run_id: claim for claim in claims.poll(4).claims}
    clock.now += 2 * writer._TRUSTED_SECONDS
    for name in ("first", "second", "third", "fourth"):
        own_writer._passes.enter(claimed[name])
        slots.request(Share(slots, claimed[name]), lambda request: None)
    asked = []

    def submit(lease, statement, rows):
        assert statement is run_sql.renew
        asked.append(lease.run_id)
        write = writer.Write(lease, statement, rows)
        own_writer._commit([write])
        return write.made

    monkeypatch.setattr(own_writer, "submit", submit)
    return SimpleNamespace(
        asked=asked,
        capacity=process.capacity,
        clock=clock,
        leases={name: claim.lease for name, claim in claimed.items()},
        passes=own_writer._passes,
        writer=own_writer,
        vouches_for=lambda name: own_writer.vouches_for(claimed[name].lease),
    )


def test_one_check_serves_every_step_that_waits_for_a_slot(worker):
    assert [worker.vouches_for(name) for name in ("first", "second", "third", "fourth")] == [True] * 4
    assert worker.asked == ["first"]


def test_a_run_that_waits_for_a_slot_and_asks_for_itself_is_vouched_for(worker):
    assert worker.vouches_for("second")


def test_a_shared_check_is_trusted_from_when_it_was_asked_and_no_longer_than_a_steps_own(worker):
    asked_at = worker.clock.now

    def answer_late():
        worker.clock.now += 1.01 * writer._TRUSTED_SECONDS

    with at_statement(run_sql.renew.statement, answer_late, after=True):
        worker.vouches_for("first")
    assert worker.leases["second"].confirmed_at == asked_at
    Run.objects.filter(pk="second").update(lease="another")
    assert not worker.vouches_for("second")


def test_an_old_pass_is_not_confirmed_by_the_check_of_its_runs_new_lease(worker):
    Run.objects.filter(pk="second").update(lease="new")
    new = replace(worker.leases["second"], token="new")
    worker.passes.enter(Claim(claims.snapshot("second"), new))
    assert worker.writer.vouches_for(new)
    assert not worker.vouches_for("second")


def test_a_lease_that_was_just_confirmed_is_not_renewed_again(worker):
    confirmed_at = worker.leases["second"].confirmed_at = worker.clock.now - 0.001
    worker.vouches_for("first")
    assert worker.leases["second"].confirmed_at == confirmed_at


def test_a_shared_check_finds_a_takeover_a_cancel_and_a_pause(worker):
    Run.objects.filter(pk="second").update(lease="another")
    Run.objects.filter(pk="third").update(has_undo=True)
    cancel("third", compensate=True)
    pause(workflow="fourth")
    assert worker.vouches_for("first")
    assert [name for name, lease in worker.leases.items() if lease.is_paused] == ["fourth"]
    assert (worker.vouches_for("second"), worker.vouches_for("third")) == (False, False)


def test_behind_slow_steps_each_checks_for_itself_since_a_shared_check_would_be_too_old(worker):
    for _ in range(20):
        worker.capacity.note_hold(1)
    assert [worker.vouches_for(name) for name in ("first", "second")] == [True, True]
    assert worker.asked == ["first", "second"]
