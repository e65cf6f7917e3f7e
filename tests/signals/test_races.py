"""Senders, waiters and transactions that overlap. A second connection forces each order."""

import contextvars
import threading

import pytest
from django.db import transaction

from django_durable import (
    SignalTimeoutError,
    cancel,
    db,
    get_run,
    log,
    signal,
    signal_with_start,
    start,
    step,
    tick,
    workflow,
)
from django_durable.db import locking
from django_durable.models import BufferedSignal, Run, SignalWaiter
from django_durable.runs import run_sql
from django_durable.signals import routing, signal_sql
from django_durable.worker import writer
from django_durable.worker.main import WorkerProcess
from tests.app.models import Mark
from tests.helpers.processes import PATIENCE, eventually, in_thread, open_transaction
from tests.helpers.races import at_statement, elsewhere, send_and_route

pytestmark = pytest.mark.django_db(transaction=True)


class Crash(BaseException):
    pass


def test_signal_between_the_look_at_the_buffer_and_the_waiters_commit_is_not_lost(postgres_only):
    run = start("awaits_either", "t")
    with at_statement(run_sql.record.statement, lambda: elsewhere(send_and_route), after=True):
        tick()
    assert get_run(run.id).result == "payload"


def test_signal_between_parking_and_suspending_is_not_lost(monkeypatch):
    run, finish, sent = start("awaits", "t"), run_sql.finish.statement, []

    def send_then_finish(**parameters):
        if not sent:
            sent.append(elsewhere(send_and_route))
            # The wake-up has not made the live lease claimable.
            assert elsewhere(tick) == 0
        return finish(**parameters)

    monkeypatch.setattr(run_sql.finish, "statement", send_then_finish)
    tick()
    assert get_run(run.id).result == "payload"


def test_signal_whose_transaction_stays_open_while_the_run_parks_is_not_lost(postgres_only):
    run = start("awaits", "t")
    with open_transaction(lambda: signal("t", "payload")) as sent:
        assert not sent.delivered
        assert tick() == 1
        assert get_run(run.id).status == "suspended"
    tick()
    assert get_run(run.id).result == "payload"


def test_run_that_waits_behind_an_open_sender_gets_its_signal():
    run = start("awaits", "t")
    with open_transaction(lambda: signal("t", "payload")):
        ticking = in_thread(tick)
    ticking.result(PATIENCE)
    tick()
    assert get_run(run.id).result == "payload"


@pytest.mark.parametrize("statement", [signal_sql.take, signal_sql.unpark, run_sql.record.statement])
def test_crash_just_after_taking_a_signal_leaves_it_in_the_buffer(statement):
    def crash():
        raise Crash

    signal("t", "payload")
    run = start("awaits_either", "t")
    with at_statement(statement, crash, after=True), pytest.raises(Crash):
        tick()
    assert (BufferedSignal.objects.count(), run.checkpoints.count()) == (1, 0)
    tick()
    assert (BufferedSignal.objects.count(), get_run(run.id).result) == (0, "payload")


def test_pass_that_lost_its_lease_takes_no_signal():
    @workflow
    def robbed(ctx):
        Run.objects.update(lease="another worker's")
        return ctx.wait_for_signal("t")

    signal("t", "payload")
    run = start(robbed)
    tick()
    assert (BufferedSignal.objects.count(), run.checkpoints.count(), SignalWaiter.objects.count()) == (1, 0, 0)


@pytest.mark.parametrize("key", [None, "same"])
def test_crossed_senders_do_not_wait_for_each_other(postgres_only, key):
    runs = [start("collects", token) for token in "AB"]
    tick()
    barrier = threading.Barrier(2, timeout=PATIENCE)

    def send(order):
        with transaction.atomic():
            for token in order:
                signal(token, order, idempotency_key=key)
                barrier.wait()

    for sender in [in_thread(send, "AB"), in_thread(send, "BA")]:
        sender.result(PATIENCE)
    signal("A", "stop")
    signal("B", "stop")
    tick()
    results = [get_run(run.id).result for run in runs]
    assert results == ([["AB"], ["BA"]] if key else [["AB", "BA"], ["BA", "AB"]])
    assert not BufferedSignal.objects.exists()


def test_crossed_senders_both_commit_where_writers_take_turns(sqlite_only):
    def send(order):
        with transaction.atomic():
            return [signal(token, order) for token in order]

    for sender in [in_thread(send, "AB"), in_thread(send, "BA")]:
        sender.result(PATIENCE)
    assert BufferedSignal.objects.count() == 4


def test_one_key_sent_twice_at_once_leaves_one_signal(postgres_only):
    with open_transaction(lambda: signal("t", 1, idempotency_key="k")):
        signal("t", 1, idempotency_key="k")
        tick()
    tick()
    assert BufferedSignal.objects.count() == 1


def test_racing_callers_of_signal_with_start_share_one_run():
    barrier = threading.Barrier(6, timeout=PATIENCE)

    def call(number):
        barrier.wait()
        return signal_with_start("collects", "t", run_id="one", token="t", payload=number).id

    assert {caller.result(PATIENCE) for caller in [in_thread(call, number) for number in range(6)]} == {"one"}
    signal("t", "stop")
    tick()
    assert sorted(Run.objects.get().result) == list(range(6))


def test_signal_with_start_does_not_wait_for_a_sender_that_holds_the_run(postgres_only):
    start("collects", "t", run_id="one")
    tick()
    with open_transaction(lambda: signal("t", 1)) as sent:
        assert sent.delivered
        elsewhere(signal_with_start, "collects", "t", run_id="one", token="t", payload="stop")
    tick()
    assert get_run("one").result == [1]


def test_signal_sent_in_time_but_committed_after_the_timeout_is_buffered(postgres_only):
    @workflow
    def hurried(ctx):
        try:
            return ctx.wait_for_signal("t", timeout=0)
        except SignalTimeoutError:
            return "timed out"

    run = start(hurried)
    with open_transaction(lambda: signal("t", "late")):
        tick()
    tick()
    assert (get_run(run.id).result, BufferedSignal.objects.get().payload) == ("timed out", "late")


def test_rolled_back_delivery_leaves_the_run_waiting():
    run = start("awaits", "t")
    tick()
    with transaction.atomic():
        assert signal("t", "never").delivered
        transaction.set_rollback(True)
    assert tick() == 0
    assert signal("t", "real") == (True, run.id)


def test_second_waiter_does_not_hold_a_thread_for_an_open_sender(postgres_only):
    first = start("awaits", "t")
    tick()
    with open_transaction(lambda: signal("t", "first's")):
        second = start("awaits", "t")
        assert elsewhere(tick) >= 1
    eventually(lambda: tick() >= 0 and get_run(second.id).status == "suspended")
    assert get_run(first.id).result == "first's"
    assert signal("t").run_id == second.id


def test_signals_for_locked_runs_do_not_keep_others_from_being_routed(postgres_only):
    start("awaits", "held")
    tick()
    with open_transaction(lambda: signal("held")):
        with transaction.atomic():
            for _ in range(routing._BATCH + 1):
                signal("held")
        with open_transaction(lambda: signal("free", "routed")):
            free = start("awaits", "free")
            tick()
        tick()
        assert get_run(free.id).result == "routed"


def test_atomic_step_does_not_deadlock_with_a_view_that_saves_a_row_and_cancels(postgres_only):
    row = Mark.objects.create(key="before")
    began, saved = threading.Event(), threading.Event()

    @step(atomic=True)
    def save():
        began.set()
        assert saved.wait(PATIENCE)
        Mark.objects.filter(pk=row.pk).update(key="step")

    @workflow
    def saves(ctx):
        ctx.step(save)

    run = start(saves)
    ticking = in_thread(tick)
    assert began.wait(PATIENCE)
    with transaction.atomic():
        Mark.objects.filter(pk=row.pk).update(key="view")
        saved.set()
        assert cancel(run.id)
    ticking.result(PATIENCE)
    assert (Mark.objects.get().key, get_run(run.id).status) == ("view", "cancelled")


@pytest.mark.parametrize("compensate", [False, True])
def test_a_cancel_just_after_the_claim_does_not_end_a_steps_backoff(monkeypatch, compensate):
    attempts, history = [], run_sql.history
    flaky = step(retries=1, backoff="1h")(lambda: attempts.append(1) or 1 / 0)
    both = workflow(name="both")(lambda ctx: ctx.parallel([lambda: ctx.step(flaky), lambda: ctx.sleep("1h")]))

    def cancel_and_read(**which):
        in_thread(lambda: cancel(run.id, compensate=compensate)).result(PATIENCE)
        return history(**which)

    run = start(both)
    tick()
    Run.objects.update(due_at=db.now())
    monkeypatch.setattr(writer, "_TRUSTED_SECONDS", PATIENCE)
    monkeypatch.setattr(run_sql, "history", cancel_and_read)
    WorkerProcess(concurrency=2, poll_interval=1, once=True).run()
    assert (get_run(run.id).status, attempts) == ("cancelled", [1])


def test_a_log_handler_is_not_called_while_the_engine_holds_a_lock(caplog, monkeypatch):
    """It may wait for another thread, which is logging to the database."""
    held = {}
    monkeypatch.setattr(caplog.handler, "emit", lambda record: held.update({record.getMessage(): db.in_transaction()}))
    waits = workflow(name="waits")(lambda ctx: ctx.wait_for_signal("t"))
    for _ in range(2):
        start(waits), tick()
    assert [is_held for line, is_held in held.items() if "replaced run" in line] == [False]


def test_a_context_that_was_copied_under_the_engines_lock_logs_afterwards(caplog):
    with locking.engine_transaction():
        copied = contextvars.copy_context()
    copied.run(log.logger.warning, "later")
    assert caplog.messages == ["later"]
