"""The database says that a lease is held, and the run is taken over while that answer is on its way."""

import time
from functools import partial

import pytest

from django_durable import Limit, cancel, current_step, get_run, pause, resume, step, tick
from django_durable.db import locking
from django_durable.engine.steps.attempts import Attempt
from django_durable.features.limits.step_gate import StepLimitGate
from django_durable.features.progress.store import CallProgress
from django_durable.features.streams.writer import ChunkWriter
from django_durable.models import Run
from django_durable.runs import claims, run_sql
from django_durable.worker import writer
from django_durable.worker.main import WorkerProcess
from tests.helpers.races import at_statement, elsewhere
from tests.helpers.shorthand import job

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def take_over(monkeypatch):
    def meanwhile():
        elsewhere(Run.objects.update, lease="another")
        clock = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600)

    return meanwhile


def test_no_step_starts_on_a_late_answer(take_over):
    ran = []
    job(lambda ctx: ctx.step(ran.append, 1))
    with at_statement(run_sql.holds, take_over, after=True):
        tick()
    assert ran == []


def test_a_worker_does_not_vouch_on_a_late_answer(take_over, monkeypatch):
    job(lambda ctx: None)
    lease, worker = claims.poll(1).claims[0].lease, WorkerProcess(concurrency=1, poll_interval=1)._writer
    monkeypatch.setattr(writer, "_TRUSTED_SECONDS", 0)
    monkeypatch.setattr(worker, "submit", lambda lease, write, rows: bool(write(rows)))
    assert worker.vouches_for(lease)
    monkeypatch.setattr(worker, "submit", lambda lease, write, rows: bool([write(rows), take_over()][0]))
    assert not worker.vouches_for(lease)


@pytest.mark.usefixtures("postgres_only")
def test_no_atomic_step_starts_if_its_transaction_was_late_to_begin(take_over, monkeypatch):
    ran = []
    job(lambda ctx: ctx.step(step(atomic=True, name="note")(lambda: ran.append(1))))
    monkeypatch.setattr(locking, "mark_atomic_step", lambda run_id, lease: take_over())
    tick()
    assert ran == []


def test_no_step_starts_if_the_run_is_taken_over_while_its_progress_is_read(take_over, monkeypatch):
    ran = []
    job(lambda ctx: ctx.step(ran.append, 1))
    # After a crash, each step looks for saved progress.
    Run.objects.update(crashes=1)
    monkeypatch.setattr(CallProgress, "load", lambda self: take_over())
    tick()
    assert (ran, Run.objects.get().lease) == ([], "another")


@pytest.mark.parametrize("read", [(CallProgress, "load"), (ChunkWriter, "take_over")])
@pytest.mark.parametrize("in_branch", [False, True])
@pytest.mark.parametrize("is_limited", [False, True])
@pytest.mark.parametrize("stop", ["cancel", "pause"])
def test_no_step_starts_if_the_run_is_stopped_while_its_progress_or_stream_is_read(
    monkeypatch, read, in_branch, is_limited, stop
):
    attempts = []

    @step(limit=Limit("one", concurrency=1) if is_limited else None)
    def work():
        attempts.append(current_step().attempt)

    run = job(lambda ctx: ctx.parallel([partial(ctx.step, work)]) if in_branch else ctx.step(work))
    Run.objects.update(crashes=1)
    action = partial(cancel, run.id) if stop == "cancel" else partial(pause, workflow="job")
    with monkeypatch.context() as patch:
        patch.setattr(*read, lambda self: elsewhere(action))
        tick()
    assert attempts == []
    resume(workflow="job")
    tick()
    assert (get_run(run.id).status, attempts) == (("cancelled", []) if stop == "cancel" else ("completed", [1]))


@pytest.mark.parametrize("was_seen", [False, True])
def test_nor_if_the_cancel_leaves_the_lease_for_undo_steps(monkeypatch, was_seen):
    ran = []

    def cancel_meanwhile(attempt):
        if attempt.entry.kind == "step":
            elsewhere(cancel, attempt.entry.run_id, compensate=True)
            # As when another branch's query finds the cancel first.
            attempt.current.journal.cancelling = was_seen

    run = job(lambda ctx: (ctx.compensate(ran.append, "undone"), ctx.step(ran.append, "step")))
    Run.objects.update(crashes=1)
    progress_store = Attempt.progress_store
    monkeypatch.setattr(Attempt, "progress_store", lambda self: cancel_meanwhile(self) or progress_store(self))
    tick()
    assert (get_run(run.id).status, ran) == ("cancelled", ["undone"])


def test_a_step_that_was_stopped_before_its_first_line_releases_its_slot(monkeypatch):
    left = []
    leave = StepLimitGate.leave
    monkeypatch.setattr(StepLimitGate, "leave", lambda self, until: left.append(leave(self, until)))
    monkeypatch.setattr(ChunkWriter, "take_over", lambda self: elsewhere(pause, workflow="job"))
    run = job(lambda ctx: ctx.step(step(limit=Limit("one", concurrency=1), name="work")(lambda: 1)))
    Run.objects.update(crashes=1)
    tick()
    # The end of the pass would release it too, but that waits for the steps of other branches.
    assert (len(left), run.checkpoints.count()) == (1, 0)
