"""Who goes first: priorities, queues and delays, and what other runs cost a claim."""

import threading
from datetime import datetime, timedelta

import pytest
from django.db import connection
from django.dispatch import Signal
from django.utils import timezone

from django_durable import (
    ChildError,
    ConfigError,
    cancel,
    get_run,
    lifecycle,
    signal,
    signal_with_start,
    start,
    workflow,
)
from django_durable.definition import registry
from django_durable.models import Run
from django_durable.runs import claims
from tests.helpers.processes import PATIENCE, in_thread, open_transaction


@pytest.fixture
def log():
    return []


@pytest.fixture
def notes(log):
    return workflow(name="notes")(lambda ctx, name: ctx.step(log.append, name))


def test_the_highest_priority_goes_first_across_workflows_and_queues_and_equals_go_in_order(durable, notes, log):
    urgent = workflow(name="urgent", priority=50, queue="other")(lambda ctx, name: ctx.step(log.append, name))
    for flow, name, priority in [
        (notes, "lowest", -100),
        (urgent, "first", 0),
        (notes, "second", None),
        (urgent, "urgent", None),
        (urgent, "third", 0),
        (notes, "highest", 100),
    ]:
        start(flow, name, priority=priority)
        durable._clock.move_to(int(timezone.now().timestamp() * 1e6) + 1000)
    durable.drain()
    assert log == ["highest", "urgent", "first", "second", "third", "lowest"]


def test_priority_holds_when_a_run_wakes_and_is_inherited(durable, notes, log):
    @workflow
    def parent(ctx, again: bool):
        if again:
            ctx.continue_as_new(False)
        ctx.wait_for_signal("go")
        ctx.start_child(notes, "child").wait(), ctx.map(notes, ["mapped"])

    run = start(parent, True, priority=7, queue="own")
    durable.drain()
    start(notes, "plain"), signal("go")
    durable.drain()
    assert log == ["child", "mapped", "plain"]
    assert (run.wait().queue, run.priority) == ("own", 7)
    assert {(each.priority, each.queue) for each in run.children.all()} == {(7, "default")}


@pytest.mark.parametrize(
    "delay", [lambda: "1h", lambda: timedelta(hours=1), lambda: timezone.now() + timedelta(hours=1)]
)
def test_a_delayed_run_is_pending_until_then(durable, log, delay):
    job = workflow(name="job")(lambda ctx: ctx.wait_for_signal("go"))
    run = signal_with_start(job, run_id="r", token="go", payload="early", delay=delay())
    assert run.due_at == timezone.now() + timedelta(hours=1)
    durable.advance("59m 59s")
    assert get_run("r").status == "pending"
    durable.advance("1s")
    assert get_run("r").result == "early"


def test_a_moment_that_has_passed_is_now(durable, notes):
    assert start(notes, "a", delay=datetime(1999, 1, 1)).due_at == timezone.now()


@pytest.mark.parametrize(
    "options",
    [{"priority": each} for each in (101, -101, "5", 1.0, True)]
    + [{"queue": ""}, {"delay": 30}, {"delay": "soon"}, {"delay": datetime.max}],
)
def test_a_bad_option_starts_nothing(db, notes, options):
    with pytest.raises(ConfigError):
        start(notes, "a", **options)
    assert not Run.objects.exists()


def test_a_bad_priority_is_refused_at_definition():
    with pytest.raises(ConfigError, match="from -100 to 100"):
        workflow(priority="high")(lambda ctx: None)


def test_a_claim_reads_none_of_the_runs_that_it_cannot_take(db, notes, monkeypatch):
    # SQLite also runs a few instructions for each known workflow, and other tests define hundreds.
    monkeypatch.setattr(registry, "workflows", {(notes.name, notes.version): notes})

    def work():
        """The rows that PostgreSQL reads, or the instructions that SQLite runs."""
        start(notes, "own")
        if connection.vendor == "sqlite":
            steps = []
            connection.connection.set_progress_handler(lambda: steps.append(1), 10)
            assert claims.poll(5, ["default"]).claims
            connection.connection.set_progress_handler(None, 0)
            return len(steps)
        read = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname ~ '^durable_run'"
        with connection.cursor() as cursor:
            cursor.execute(read)
            before = cursor.fetchone()[0]
            assert claims.poll(5, ["default"]).claims
            cursor.execute(read)
            return cursor.fetchone()[0] - before

    kinds = [{"queue": "bulk", "workflow": "notes"}, {"workflow": "unknown"}, {"workflow": "notes", "format": 99}]
    Run.objects.bulk_create(
        Run(id=queue, queue=queue, workflow="notes", due_at=1, created_at=0)
        for queue in (f"{side} tenant {number}" for side in "az" for number in range(700))
    )
    Run.objects.bulk_create(
        Run(id=number, due_at=number, created_at=0, priority=number % 100, **kinds[number % 3])
        for number in range(6000)
    )
    connection.cursor().execute("ANALYZE durable_runs" if connection.vendor == "postgresql" else "SELECT 1")
    assert 0 < work() < 600


def test_a_claim_finds_each_of_its_queues_among_the_others(db, notes):
    for queue in ("a", "B", "c", "d", "e", "f", "Z"):
        start(notes, queue, run_id=queue, queue=queue)
    assert {each.run.run_id for each in claims.poll(9, ["e", "empty", "B", "d"]).claims} == {"B", "d", "e"}


@pytest.mark.django_db(transaction=True)
def test_runs_that_an_open_transaction_holds_hide_no_others(postgres_only, notes):
    held = [start(notes, "held", priority=9).id for _ in range(20)]
    free = start(notes, "free")
    with open_transaction(lambda: [cancel(each) for each in held]):
        assert [each.run.run_id for each in claims.poll(2).claims] == [free.id]


def test_a_receiver_can_supply_a_workflow_that_is_missing(durable, redeploy, monkeypatch, notes, log):
    monkeypatch.setattr(lifecycle, "workflow_missing", Signal())
    start(notes, "found"), Run.objects.create(id="x", workflow="gone", due_at=1, created_at=0)
    known, asked = registry.newest("notes"), []
    redeploy(notes)

    def supply(name, **kwargs):
        asked.append(name)
        if name == "notes":
            registry.register(known)

    lifecycle.workflow_missing.connect(supply)
    durable.drain(), durable.drain()
    assert log == ["found"] and sorted(asked) == ["gone", "notes"]


def test_a_thread_finds_a_missing_workflow_that_another_is_still_loading(durable, redeploy, monkeypatch, notes):
    monkeypatch.setattr(lifecycle, "workflow_missing", Signal())
    first_thread = threading.get_ident()
    known, found = registry.newest("notes"), []
    redeploy(notes)

    def supply(name, **kwargs):
        if threading.get_ident() == first_thread:
            found.append(in_thread(claims.load_missing_workflows, [name]).result(PATIENCE))
        else:
            # A receiver that looks for the workflow itself is not called again.
            found.append(claims.load_missing_workflows([name]))
            registry.register(known)

    lifecycle.workflow_missing.connect(supply)
    assert claims.load_missing_workflows(["notes"])
    assert found == [False, True]


def test_a_map_can_let_every_child_end_and_tells_its_progress(durable):
    @workflow
    def child(ctx, number: int) -> timedelta:
        ctx.sleep(timedelta(minutes=number + 1))
        return timedelta(days=6 // number)

    @workflow
    def parent(ctx):
        results = ctx.map(child, range(4), concurrency=2, return_exceptions=True)
        return [[each.index, each.status] if isinstance(each, ChildError) else each.days for each in results]

    run = start(parent)
    assert run.progress is None
    durable.advance("1m")
    assert run.progress == (1, 4)
    cancel(run.children.get(id__endswith="-2").id)
    durable.advance("1h")
    assert run.wait().result == [[0, "failed"], 6, [2, "cancelled"], 2] and run.progress == (4, 4)


def test_a_collected_error_has_the_childs_error_and_no_advice_to_catch_it(durable):
    child = workflow(name="child")(lambda ctx, number: 6 // number)

    @workflow
    def parent(ctx):
        [collected] = ctx.map(child, [0], return_exceptions=True)
        try:
            ctx.map(child, [0])
        except ChildError as raised:
            return [[each.error, "Catch ChildError" in str(each)] for each in (collected, raised)]

    (error, advises), raised = start(parent).wait().result
    assert error.startswith("ZeroDivisionError") and not advises and raised == [error, True]
