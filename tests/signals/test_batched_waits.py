"""On PostgreSQL a plain wait begins in one statement, which many runs share. Anything else takes a transaction."""

import pytest
from django.db import OperationalError, connection

from django_durable import SignalTimeoutError, get_run, signal, start, tick, workflow
from django_durable.models import BufferedSignal, Checkpoint, Run, SignalWaiter
from django_durable.runs import claims
from django_durable.signals import wait_sql, waiters
from django_durable.worker.main import WorkerProcess
from tests.helpers.processes import open_transaction
from tests.helpers.races import at_statement, elsewhere, send_and_route
from tests.helpers.shorthand import job

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("postgres_only")]


def rows_for(*tokens):
    for token in tokens:
        start("awaits", token)
    place = {"position": 1, "kind": "signal", "name": "t", "detail": "{}"}
    claimed = claims.poll(len(tokens)).claims
    return [{**claim.lease.fence(), **place, "token": token} for claim, token in zip(claimed, tokens, strict=True)]


def payloads_left():
    return list(BufferedSignal.objects.order_by("pk").values_list("payload", flat=True))


def test_one_statement_parks_some_runs_and_gives_others_their_first_signal():
    signal("b", 1), signal("b", 2), signal("c", None)
    rows = rows_for("a", "b", "c")
    assert len(wait_sql.begin(rows)) == 3
    assert [row["written"] for row in rows] == [
        ["waiting", None, None, None],
        ["completed", "1", "b", None],
        ["completed", "null", "c", None],
    ]
    assert (payloads_left(), SignalWaiter.objects.get().token) == ([2], "a")


@pytest.mark.parametrize("has_signal", [False, True])
def test_of_two_runs_on_one_token_only_one_is_served(has_signal):
    if has_signal:
        signal("t", 1)
    assert len(wait_sql.begin(rows_for("t", "t"))) == Checkpoint.objects.count() == 1


def test_a_stale_lease_takes_nothing():
    signal("t", 1)
    rows = rows_for("t")
    Run.objects.update(lease="another")
    assert (wait_sql.begin(rows), payloads_left()) == ({}, [1])


def test_a_locked_first_signal_is_neither_waited_for_nor_overtaken():
    signal("t", 1), signal("t", 2)
    rows = rows_for("t")
    with open_transaction(lambda: BufferedSignal.objects.select_for_update().order_by("pk").first()):
        assert wait_sql.begin(rows) == {}
    assert (payloads_left(), SignalWaiter.objects.exists()) == ([1, 2], False)


def test_a_run_that_is_parking_on_the_same_token_is_not_waited_for():
    rival, *rows = rows_for("t", "t", "other")
    with open_transaction(lambda: waiters.park(rival["run_id"], 1, ["t"], None, False)):
        assert list(elsewhere(wait_sql.begin, rows)) == [rows[1]["run_id"]]


def test_a_signal_that_is_routed_as_the_run_parks_is_not_lost():
    run = start("awaits", "t")
    with at_statement(wait_sql.begin.statement, lambda: elsewhere(send_and_route), after=True):
        tick()
    assert get_run(run.id).result == "payload"


@pytest.mark.parametrize("is_sent_first", [False, True])
def test_a_commit_whose_answer_is_lost_loses_no_signal(is_sent_first):
    def lose_answer():
        connection.connection.close()
        raise OperationalError("server closed the connection unexpectedly")

    run = job(lambda ctx: [ctx.wait_for_signal("t"), ctx.wait_for_signal("t")])
    if is_sent_first:
        signal("t", 1), signal("t", 2)
    with at_statement(wait_sql.begin.statement, lose_answer, after=True):
        tick()
    if not is_sent_first:
        signal("t", 1), signal("t", 2)
    tick()
    assert (get_run(run.id).result, payloads_left()) == ([1, 2], [])


def test_a_deadline_that_has_passed_parks_nothing():
    def impatient(ctx):
        try:
            return ctx.wait_for_signal("t", timeout="0s")
        except SignalTimeoutError:
            return "late"

    run = job(impatient)
    assert (tick(), get_run(run.id).result, SignalWaiter.objects.exists()) == (1, "late", False)


def test_a_worker_begins_many_runs_waits_together(monkeypatch):
    relay = workflow(name="relay")(lambda ctx: ctx.wait_for_signal(ctx.run_id))
    for number in range(100):
        signal(start(relay).id, number)
    seen, statement = [], wait_sql.begin.statement
    monkeypatch.setattr(wait_sql.begin, "statement", lambda **given: seen.append(1) or statement(**given))
    WorkerProcess(concurrency=8, poll_interval=1, once=True).run()
    assert [run.result for run in Run.objects.order_by("created_at")] == list(range(100))
    assert 0 < len(seen) < 100
