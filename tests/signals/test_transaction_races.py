"""Broadcasts, saves and restarts against the runs that they concern. A second connection forces each order."""

from contextlib import contextmanager

import pytest
from django.db import connection
from django.db.models import Q

from django_durable import broadcast, cancel, get_run, retry, signal_with_start, start, tick, workflow
from django_durable.db import wakeups
from django_durable.models import BufferedSignal, Run, Subscriber
from django_durable.runs import run_sql
from django_durable.signals import routing, signal_sql
from tests.app.models import Mark
from tests.helpers.processes import PATIENCE, eventually, in_thread, open_transaction
from tests.helpers.races import at_statement, elsewhere

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("postgres_only")]


@contextmanager
def after_sql(words, action, *, skip=0):
    """Call `action` once, just after this connection has run a statement with those words."""
    pending = [action, *[lambda: None] * skip]

    def wrapper(execute, sql, params, many, context):
        result = execute(sql, params, many, context)
        if pending and words in sql:
            pending.pop()()
        return result

    with connection.execute_wrapper(wrapper):
        yield
    assert not pending, "the statement was never run"


def someone_waits_for_a_lock():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
        return cursor.fetchone()


def routed(fn, *args):
    """An action that has been committed and routed elsewhere by the time that it returns."""
    return lambda: elsewhere(lambda: (fn(*args), routing.route_all()))


@pytest.fixture
def reader():
    @workflow
    def reader(ctx):
        return list(iter(ctx.subscribe("news").wait, "stop"))

    return reader


def heard_by(*runs):
    broadcast("news", "stop"), tick()
    return [get_run(run.id).result for run in runs]


def test_a_broadcast_that_commits_after_the_subscription_is_heard(reader):
    with open_transaction(lambda: broadcast("news", 1)):
        run = start(reader)
        tick()
    assert heard_by(run) == [[1]]


def test_a_broadcast_that_is_routed_while_the_subscription_commits_is_heard(reader):
    run = start(reader)
    with after_sql('INSERT INTO "durable_subscribers"', routed(broadcast, "news", 1)):
        tick()
    assert run.checkpoints.get(position=2).result == 1
    assert heard_by(run) == [[1]]


def test_a_broadcast_that_is_routed_while_the_wait_commits_wakes_it(reader):
    run = start(reader)
    with at_statement(signal_sql.oldest, routed(broadcast, "news", 1), after=True):
        tick()
    assert run.checkpoints.get(position=2).result == 1


def test_a_subscriber_does_not_hear_an_earlier_broadcast_that_the_router_is_still_logging(reader):
    broadcast("news", "before")
    run = start(reader)
    with open_transaction(routing.route):
        ticking = in_thread(tick)
        eventually(someone_waits_for_a_lock)
    ticking.result(PATIENCE)
    assert heard_by(run) == [[]]


def test_a_broadcast_that_commits_after_a_later_one_is_not_skipped(reader):
    runs = start(reader), start(reader)
    tick()
    with open_transaction(lambda: broadcast("news", "slow")):
        broadcast("news", "quick"), tick()
    assert heard_by(*runs) == [["quick", "slow"]] * 2


def test_two_copies_of_one_broadcast_are_heard_once(reader):
    run = start(reader)
    tick()
    with open_transaction(lambda: broadcast("news", 1, idempotency_key="k")):
        broadcast("news", 1, idempotency_key="k"), tick()
    assert heard_by(run) == [[1]]


def test_a_locked_subscriber_holds_up_no_other_and_is_served_later(reader):
    held, free = start(reader), start(reader)
    tick()
    with open_transaction(lambda: list(Subscriber.objects.filter(run=held).select_for_update())):
        broadcast("news", 1)
        assert heard_by(free, held) == [[1], None]
    tick()
    assert get_run(held.id).result == [1]


def test_a_broadcast_reaches_a_revived_run_whose_wait_is_committing():
    @workflow
    def twice(ctx):
        return ctx.subscribe("news").wait(timeout=waits.pop(0))

    waits = [0, None, None]
    run = start(twice)
    tick()
    # As the router leaves it, once what it had missed has been pruned.
    Subscriber.objects.update(dormant_since=1)
    retry(run.id)
    with at_statement(signal_sql.oldest, routed(broadcast, "news", 1), after=True):
        tick()
    tick()
    assert get_run(run.id).result == 1


@pytest.fixture
def pay(settings):
    """Start a run that waits for a row, and return what saves that row."""
    settings.DURABLE = {**settings.DURABLE, "WATCH": ["app.Mark"]}
    row = Mark.objects.create(key="new")
    start(workflow(name="job")(lambda ctx: ctx.wait_until(Mark, row.pk, Q(key="paid"))), run_id="r")
    return Mark(pk=row.pk, key="paid").save


def test_a_save_whose_transaction_stays_open_while_the_wait_begins_wakes_it(pay):
    with open_transaction(pay):
        tick()
        assert get_run("r").status == "suspended"
    tick()
    assert get_run("r").status == "completed"


@pytest.mark.parametrize(
    ("words", "skip"), [('"app_mark"', 0), ("INSERT INTO durable_signal_waiters", 0), ('"app_mark"', 1)]
)
def test_a_save_that_is_routed_at_any_point_of_the_waits_beginning_is_noticed(pay, words, skip):
    with after_sql(words, routed(pay), skip=skip):
        tick()
    assert get_run("r").status == "completed"


def test_a_save_that_is_routed_while_the_wait_ends_leaves_no_signal(pay):
    tick(), pay()
    routing.route_all(), pay()
    with after_sql('DELETE FROM "durable_buffered_signals"', lambda: elsewhere(routing.route), skip=1):
        tick()
    assert (get_run("r").status, BufferedSignal.objects.count()) == ("completed", 0)


def test_a_save_tells_workers_at_once_only_if_its_row_is_watched(pay, psycopg3_only):
    ear = wakeups.Listener(connection)
    Mark.objects.get().save()
    assert not ear.has_heard()
    elsewhere(tick)
    Mark.objects.exists(), ear.has_heard()
    elsewhere(pay)
    eventually(ear.has_heard)


@pytest.fixture
def taken():
    seen = []
    workflow(name="job")(lambda ctx: ctx.step(seen.append, ctx.wait_for_signal("t")))
    return seen


def send(payload):
    return signal_with_start("job", run_id="r", token="t", payload=payload, restart=True)


def assert_settled():
    assert (get_run("r").status, BufferedSignal.objects.count()) == ("completed", 0)


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("is_routed", [False, True])
def test_a_signal_just_before_or_after_the_ending_is_taken_once(taken, after, is_routed):
    send(1)
    with at_statement(
        run_sql.finish.statement, routed(send, 2) if is_routed else lambda: elsewhere(send, 2), after=after
    ):
        tick()
    assert taken == [1, 2]
    assert_settled()


def test_a_signal_whose_transaction_stays_open_across_the_ending_is_taken(taken):
    send(1)
    with open_transaction(lambda: send(2)):
        tick()
        assert (taken, get_run("r").status) == ([1], "completed")
    tick()
    assert taken == [1, 2]
    assert_settled()


def test_a_signal_that_meets_the_router_while_the_ending_holds_the_run_is_taken(taken):
    send(1)
    routing.route_all()
    with after_sql('UPDATE "durable_buffered_signals"', routed(send, 2)):
        tick()
    assert taken == [1, 2]
    assert_settled()


def test_two_senders_restart_an_ended_run_once(taken):
    send(1), tick()
    with open_transaction(lambda: send(2)) as first:
        second = in_thread(send, 3)
        eventually(someone_waits_for_a_lock)
    assert second.result(PATIENCE).generation == first.generation
    tick()
    assert taken == [1, 2, 3]
    assert_settled()


def test_a_cancel_that_waits_behind_a_restart_cancels_the_new_run(taken):
    send(1), tick()
    with open_transaction(lambda: send(2)):
        cancelling = in_thread(cancel, "r")
        eventually(someone_waits_for_a_lock)
    assert cancelling.result(PATIENCE)
    assert Run.objects.get().status == "cancelled"
