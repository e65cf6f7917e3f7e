"""`stats()`, and which failures need attention."""

import json
import time
from contextlib import suppress

import pytest
from django.core.management import call_command
from django.db import connection

from django_durable import (
    ChildError,
    Limit,
    RunNotFoundError,
    bounds,
    cancel,
    db,
    dismiss,
    retry,
    signal,
    start,
    stats,
    workflow,
)
from django_durable.features.monitoring import hourly_counts
from django_durable.models import Run
from django_durable.worker.models import Worker
from django_durable.worker.registration import Registration
from tests.features.monitoring.helpers import attention, charge, enlist, fail
from tests.helpers.shorthand import job


def groups(**options):
    return [(each["workflow"], each["step"], each["count"]) for each in stats(**options)["failures"]]


def test_a_worker_is_listed_until_two_leases_after_its_last_beat(durable):
    enlist()
    durable.advance("59s")
    assert [each["last_beat_seconds"] for each in stats()["workers"]] == [59]
    durable.advance("2s")
    assert stats()["workers"] == []
    Registration([], 1).clear()
    assert not Worker.objects.exists()


def test_due_runs_are_counted_by_queue_with_why_no_worker_can_take_them(durable):
    def lacks():
        return {(each["workflow"], each["lacks"], each["due"]) for each in stats()["unserved"]}

    start("quick"), start("quick", priority=5), start("heavy"), start("quick", delay="1h")
    enlist(stopping=True)
    assert lacks() == {("quick", "worker", 2), ("heavy", "worker", 1)}
    enlist("default")
    job(lambda ctx: None)
    assert lacks() == {("heavy", "queue", 1), ("job", "code", 1)}
    found = {each["name"]: (each["due"], each["workers"]) for each in stats()["queues"]}
    assert (found["default"], found["heavy"], stats()["due"]) == ((3, 1), (1, 0), 4)
    enlist()
    assert lacks() == set()
    Run.objects.filter(workflow="heavy").update(format=99)
    assert lacks() == {("heavy", "code", 1)}


@pytest.mark.parametrize(
    ("one", "other", "together"),
    [
        ("Order 12 costs 9.50", "Order 40417 costs 1,200", True),
        ("No row 0b0e5c1e-8f3c-4c58-9d3c-5a1f7e2f9a10", "No row fa0e5c1e-aaaa-4c58-bbbb-5a1f7e2f9abc", True),
        ("No such customer: 'cus_NffrFeUfNVHibz'", "No such customer: 'cus_9s6XKzkNRiz8i3'", True),
        ("ann@example.com bounced at 2026-01-02T10:00:01", "bo.b@x.org bounced at 2026-11-12T09:10:11", True),
        pytest.param("Order 1: " + "long " * 300, "Order 1000: " + "long " * 300, True, id="long"),
        ("Order 12 is gone", "Order 12 is locked", False),
        ("No key 'name'", "No key 'price'", False),
    ],
)
def test_errors_that_differ_only_in_ids_and_numbers_fall_together(durable, one, other, together):
    fail(one, other)
    durable.drain()
    assert [count for _, _, count in groups()] == ([2] if together else [1, 1])


def test_other_workflows_steps_and_exceptions_are_other_groups(durable):
    pay, _ = fail("Down", "Down", at="send1")
    start(pay, ["Down", "send2"])
    fail("Down", name="refund", at="send1")

    @workflow
    def fetch(ctx, name):
        raise type(name, (Exception,), {})("Down")

    start(fetch, "Http404"), start(fetch, "Http500")
    durable.drain()
    assert groups()[0] == ("pay", "send1", 2)
    assert sorted(groups()[1:]) == [("fetch", "", 1), ("fetch", "", 1), ("pay", "send2", 1), ("refund", "send1", 1)]


def test_a_flood_of_failures_is_sampled_says_so_and_hides_no_other_workflow(durable, monkeypatch):
    monkeypatch.setattr(bounds, "GROUPED", 24)
    fail("Rare", "Rare", name="refund")
    durable.advance("1m")
    fail(*["Down"] * 30)
    durable.drain()
    assert groups() == [("pay", "charge", 22), ("refund", "charge", 2)]
    assert ([each["exact"] for each in stats()["failures"]], stats()["approximate"]) == ([False, True], ["failures"])
    assert (groups(exact=True)[0], stats(exact=True)["approximate"]) == (("pay", "charge", 30), [])


def test_past_the_limit_a_count_is_an_estimate_and_says_so(durable, monkeypatch, capsys):
    monkeypatch.setattr(bounds, "COUNTED", 20)
    monkeypatch.setattr(bounds, "COUNTED_IN_LANE", 10)
    for number in range(120):
        start("quick", queue=["a", "b", "b"][number % 3])
    cancel(start("quick").id)
    if connection.vendor == "postgresql":
        connection.cursor().execute("ANALYZE durable_runs")
    found = stats()
    assert set(found["approximate"]) == {"runs.pending", "due", "queues", "unserved"}
    figures = [found["runs"]["pending"], found["due"], *(each["due"] for each in found["queues"][:2])]
    assert (figures, found["runs"]["cancelled"]) == (pytest.approx([120, 120, 40, 80], rel=0.2), 1)
    call_command("durable", "stats")
    assert "120 (estimated)" in capsys.readouterr().out
    call_command("durable", "stats", "--exact", "--json")
    found = json.loads(capsys.readouterr().out)
    assert (found["approximate"], found["unserved"][0]["due"], found["workers"]) == ([], 40, [])


def work_of(call):
    """What the database does meanwhile: SQLite's instructions, or the rows and index entries that PostgreSQL reads."""
    if connection.vendor == "sqlite":
        steps = []
        connection.connection.set_progress_handler(lambda: steps.append(1), 100)
        call()
        connection.connection.set_progress_handler(None, 0)
        return len(steps)
    read = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE starts_with(relname, 'durable_run')"
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE durable_runs")
        cursor.execute(read)
        before = cursor.fetchone()[0]
        call()
        cursor.execute(read)
        return cursor.fetchone()[0] - before


def test_stats_reads_no_more_when_there_are_many_times_the_runs(db, monkeypatch):
    for name in ("COUNTED", "COUNTED_IN_LANE", "GROUPED", "CHARTED"):
        monkeypatch.setattr(bounds, name, 20)

    def add(first, last):
        connection.cursor().execute(f"""
            INSERT INTO durable_runs (
                id, workflow, version, queue, status, error, generation, created_at, ended_at, due_at,
                woken, cancelling, crashes, setbacks)
            WITH RECURSIVE numbers(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last}),
                states(status, ended, due) AS (
                    VALUES ('completed', 0, NULL), ('failed', 0, NULL), ('pending', NULL, 0), ('suspended', NULL, 1e12))
            SELECT status || n, 'quick', 1, 'default', status, 'Down', '', n, {now} + ended - n, {now} + due - n,
                false, false, 0, 0
            FROM numbers, states""")

    if connection.vendor == "postgresql":
        # Or the index entries of earlier tests' dead rows would be counted.
        connection.cursor().execute("TRUNCATE durable_runs CASCADE")
    now = time.time_ns() // 1000
    add(1, 500)
    few = work_of(stats)
    add(501, 5000)
    assert work_of(stats) < 2 * few


def test_endings_are_charted_by_hour_and_workers_tally_them_once(durable, monkeypatch):
    def chart():
        return [(each["completed"], each["cancelled"], each["exact"]) for each in stats()["endings"][-3:]]

    start("quick", "too old").wait()
    durable.advance("24h")
    for hour in range(2):
        for number in range(6):
            start("quick", f"{hour}-{number}").wait()
        cancel(start("quick").id)
        durable.advance("1h")
    assert chart() == [(6, 1, True), (6, 1, True), (0, 0, True)]
    assert sum(each["completed"] for each in stats()["endings"]) == 12
    monkeypatch.setattr(bounds, "CHARTED", 8)
    assert [exact for _, _, exact in chart()] == [False, True, True]
    assert [hourly_counts.advance(db.now()) for _ in range(3)] == [True, True, False]
    start("quick", "later").wait()
    assert chart() == [(6, 1, True), (6, 1, True), (1, 0, True)]


def test_limits_at_which_runs_wait_are_listed(durable, admin_client, monkeypatch):
    crm = Limit("crm", concurrency=1, key=lambda tenant: tenant)
    sync = workflow(name="sync", limit=crm)(lambda ctx, tenant: ctx.sleep("1h"))
    for tenant in "aaabbc":
        start(sync, tenant)
    durable.drain()
    assert [(each["key"], each["in_use"], each["waiting"]) for each in stats()["limits"]] == [("a", 1, 2), ("b", 1, 1)]
    assert "Busy limits" in admin_client.get("/admin/django_durable/overview/").text
    monkeypatch.setattr(bounds, "COUNTED_IN_LIMIT_QUEUE", 1)
    assert stats()["approximate"] == ["limits"]
    monkeypatch.setattr(bounds, "LIMIT_QUEUES_READ", 2)
    assert "limits.keys" in stats()["approximate"] and len(stats(exact=True)["limits"]) == 2


def test_a_dismissed_failure_needs_no_attention_until_it_fails_again(durable, capsys):
    _, [run] = fail("Down")
    assert not dismiss(run.id)
    durable.drain()
    assert (attention(), dismiss(run.id), dismiss(run.id)) == ({"pay"}, True, False)
    assert (attention(), groups(), stats()["runs"]["failed"]) == (set(), [], 1)
    retry(run.id)
    durable.drain()
    assert (attention(), groups()) == ({"pay"}, [("pay", "charge", 1)])
    call_command("durable", "dismiss", run.id)
    assert ("is dismissed" in capsys.readouterr().out, attention()) == (True, set())
    with pytest.raises(RunNotFoundError):
        dismiss("nobody")


@pytest.fixture
def child():
    return workflow(name="child")(lambda ctx, number: ctx.step(charge, "Down"))


def waits_at_once(ctx, child):
    ctx.start_child(child, 1).wait()


def waits_later(ctx, child):
    started = ctx.start_child(child, 1)
    ctx.sleep("1m")
    started.wait()


HEARING = {
    "at once": waits_at_once,
    "later": waits_later,
    "in a branch": lambda ctx, child: ctx.parallel([lambda: waits_at_once(ctx, child)]),
    "map": lambda ctx, child: ctx.map(child, [1, 2]),
    "collecting map": lambda ctx, child: ctx.map(child, [1, 2], return_exceptions=True),
}


@pytest.mark.parametrize("how", HEARING)
def test_a_childs_failure_that_its_parent_handles_needs_no_attention(durable, child, how):
    def parent(ctx):
        with suppress(ChildError):
            HEARING[how](ctx, child)
        ctx.wait_for_signal("go")
        ctx.continue_as_new()

    job(parent)
    durable.advance("1m")
    assert Run.objects.filter(workflow="child", status="failed").exists()
    assert (attention(), groups()) == (set(), [])
    signal("go")
    durable.advance("1m")
    assert attention() == set()


def test_a_child_that_nobody_waits_for_needs_attention(durable, child):
    job(lambda ctx: ctx.start_child(child, 1).run_id).wait()
    assert (attention(), groups()) == ({"child"}, [("child", "charge", 1)])


def test_a_child_that_fails_its_parent_is_grouped_and_dismissed_with_it(durable, child):
    parent = job(lambda ctx: waits_at_once(ctx, child)).wait()
    assert (attention(), [name for name, _, _ in groups()]) == ({"job", "child"}, ["job"])
    dismiss(parent.id)
    assert attention() == set()
