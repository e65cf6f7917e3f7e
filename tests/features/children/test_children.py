"""Children, fan-out and compensation."""

from contextlib import suppress
from decimal import Decimal

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_durable import ChildError, SignalTimeoutError, cancel, get_run, retry, signal, start, step, workflow
from django_durable.models import BufferedSignal, Run
from tests.app.flows.worker import mark
from tests.helpers.shorthand import marks


def statuses(run):
    return [each.status for each in run.children.order_by("pk")]


@pytest.fixture
def halve(durable):
    @workflow
    def halve(ctx, minutes: int) -> Decimal:
        ctx.sleep(f"{minutes}m")
        assert minutes != 13, "unlucky"
        return Decimal(minutes) / 2

    return halve


def test_a_parent_is_suspended_until_its_child_gives_a_typed_result(durable, halve):
    @workflow
    def parent(ctx):
        slow, fast = ctx.start_child(halve, 5), ctx.start_child("halve", 1)
        with pytest.raises(SignalTimeoutError):
            slow.wait(timeout="2m")
        assert (slow.wait(), fast.wait(), slow.wait()) == (Decimal("2.5"), Decimal("0.5"), Decimal("2.5"))
        return sorted([slow.run_id, fast.run_id])

    run = start(parent)
    durable.advance("3m")
    assert (get_run(run.id).status, get_run(run.id).due_at) == ("suspended", None)
    durable.advance("2m")
    assert run.wait().result == sorted(each.id for each in run.children.all())


@pytest.mark.parametrize(("ending", "words"), [("failed", "unlucky"), ("cancelled", "was cancelled")])
def test_a_child_that_does_not_complete_raises_in_its_parent(durable, halve, ending, words):
    @workflow
    def parent(ctx):
        try:
            ctx.start_child(halve, 13).wait()
        except ChildError as error:
            return error.status, str(error)

    run = start(parent)
    durable.drain()
    if ending == "cancelled":
        cancel(run.children.get().id)
    durable.advance("13m")
    assert run.wait().result[0] == ending and words in run.result[1]


@pytest.mark.parametrize("compensate", [False, True])
def test_cancelling_a_parent_cancels_its_descendants(durable, compensate):
    @workflow
    def tree(ctx, depth: int):
        ctx.compensate(mark, depth)
        ctx.map(tree, [depth - 1] * 2, concurrency=1) if depth else ctx.sleep("1d")

    run = start(tree, 2)
    durable.drain()
    cancel(run.id, compensate=compensate)
    durable.advance("2d")
    assert list(Run.objects.values_list("status", flat=True)) == ["cancelled"] * 5
    assert set(marks()) >= {"0", "1", "2"} if compensate else marks() == []


def test_a_cancel_reaches_past_a_child_that_has_ended(durable):
    @workflow
    def line(ctx, depth: int):
        if depth:
            ctx.start_child(line, depth - 1)
        if depth != 1:
            ctx.sleep("1d")

    run = start(line, 2)
    durable.drain()
    cancel(run.id)
    assert {each.input: each.status for each in Run.objects.all()} == {2: "cancelled", 1: "completed", 0: "cancelled"}


class Crash(BaseException):
    pass


@pytest.mark.parametrize(
    "spawns", [lambda ctx: [ctx.start_child("quick").wait()], lambda ctx: ctx.map("quick", [None])]
)
def test_a_child_is_started_once_whichever_statement_the_process_dies_at(durable, spawns):
    parent = workflow(name="parent")(spawns)
    for fatal in range(1, 200):
        run, seen = start(parent), []

        def die(execute, sql, *rest, seen=seen, fatal=fatal):
            result = execute(sql, *rest)
            seen.extend(["durable_" in sql] * ("durable_" in sql))
            if len(seen) == fatal and "durable_" in sql:
                raise Crash
            return result

        with suppress(Crash), connection.execute_wrapper(die):
            durable.drain()
        durable.advance("31s")
        assert (run.wait().result, run.children.count(), len(marks())) == (["quick"], 1, fatal)
        if len(seen) < fatal:
            break
    assert 15 < fatal < 199


def test_map_returns_results_in_input_order_and_respects_its_concurrency(durable, halve):
    @workflow
    def fans(ctx):
        assert ctx.map(halve, []) == []
        return [str(each) for each in ctx.map(halve, iter([9, 1, 2, 3, 4]), concurrency=2)]

    run, at_work = start(fans), []
    for _ in range(10):
        durable.drain()
        at_work.append(statuses(run).count("suspended"))
        durable.advance("1m")
    assert at_work == [2] * 9 + [1]
    assert (run.wait().result, BufferedSignal.objects.count()) == (["4.5", "0.5", "1", "1.5", "2"], 0)


def test_a_failed_child_names_its_input_and_cancels_the_rest(durable, halve):
    @workflow
    def fans(ctx):
        try:
            ctx.map(halve, [1, 13, 20, 30, 40], concurrency=3)
        except ChildError as error:
            ctx.sleep("1h")
            return error.index, error.input, str(error)

    run = start(fans)
    durable.advance("2h")
    assert run.wait().result[:2] == [1, 13] and "for input 1 (13)" in run.result[2]
    assert statuses(run) == ["completed", "failed", "cancelled", "cancelled", "cancelled"]


def test_map_costs_queries_in_proportion_to_its_inputs_and_replays_the_parent_once(durable):
    passes, costs = [], []

    @workflow
    def fans(ctx, count: int):
        passes.append(count)
        return len(ctx.map("heavy", [None] * count, concurrency=4))

    for count in (20, 200):
        with CaptureQueriesContext(connection) as queries:
            assert start(fans, count).wait().result == count
        costs.append(len(queries) / count)
    # The third of each is the test kit's replay of the run that has ended.
    assert passes == [20] * 3 + [200] * 3 and costs[1] <= costs[0] * 1.2


@pytest.mark.parametrize("arguments", [({1, 2}, None), ("12", None), ([1], 0), (["x"], None), (range(10**9), None)])
def test_a_bad_map_starts_no_child(durable, halve, arguments):
    run = start(workflow(name="fans")(lambda ctx: ctx.map(halve, arguments[0], concurrency=arguments[1])))
    assert (run.wait().status, Run.objects.count()) == ("failed", 1)


@pytest.fixture
def trip(durable):
    @workflow
    def trip(ctx):
        for part in ("flight", "hotel"):
            ctx.step(mark, part)
            ctx.compensate(mark, f"no {part}")
        assert ctx.wait_for_signal("car"), "no cars"
        ctx.compensate(mark, "no car")

    run = start(trip)
    durable.drain()
    return run


@pytest.mark.parametrize(
    ("end", "status", "undone"),
    [
        (lambda run: signal("car", True), "completed", False),
        (lambda run: signal("car", False), "failed", True),
        (lambda run: cancel(run.id), "cancelled", True),
        (lambda run: cancel(run.id, compensate=False), "cancelled", False),
        (lambda run: cancel(run.id, compensate=True), "cancelled", True),
    ],
)
def test_undo_steps_run_newest_first_on_failure_and_on_a_cancel(trip, end, status, undone):
    end(trip)
    assert (trip.wait().status, marks()[2:]) == (status, ["no hotel", "no flight"] * undone)
    assert (trip.checkpoints.filter(kind="undo").count(), retry(trip.id)) == (2 * undone, False)


@pytest.mark.parametrize("cancelled", [False, True])
def test_an_undo_step_that_fails_for_good_blocks_the_run_until_it_is_retried(durable, cancelled):
    broken = [True]

    @step(retries=1)
    def refund():
        assert not broken, "the bank is shut"
        mark("refunded")

    @workflow
    def pays(ctx):
        ctx.compensate(mark, "last"), ctx.compensate(refund), ctx.compensate(mark, "first")
        ctx.wait_for_signal("never", timeout="1h")

    run = start(pays)
    durable.drain()
    if cancelled:
        cancel(run.id, compensate=True)
    durable.advance("1d")
    assert (run.wait().status, marks()) == ("blocked", ["first"]) and "the bank is shut" in run.error
    broken.clear()
    assert retry(run.id)
    assert (run.wait().status, marks()) == ("cancelled" if cancelled else "failed", ["first", "refunded", "last"])


def test_compensation_survives_a_kill_halfway(worker, gate):
    first = worker(durable={"LEASE": "1s"})
    run = start("undoes", gate.path)
    gate.reached()
    first.kill()
    gate.open()
    worker()
    assert (run.wait("45s").status, marks()) == ("failed", ["undone first", "undone last"])
    assert "no seats" in run.error


def test_a_cancel_records_the_step_in_flight_so_that_it_is_undone(worker, gate):
    worker()
    run = start("books_at_gate", gate.path)
    gate.reached()
    assert cancel(run.id, compensate=True) and get_run(run.id).status == "running"
    gate.open()
    assert (run.wait("45s").status, marks(), len(gate.arrivals)) == ("cancelled", ["undone"], 1)


def test_a_child_that_is_cancelled_while_it_is_held_frees_no_place_in_its_map(durable):
    child = workflow(name="held")(lambda ctx, number: ctx.wait_for_signal(f"go:{number}"))
    parent = workflow(name="holds")(lambda ctx: len(ctx.map(child, range(5), concurrency=1, return_exceptions=True)))
    run = start(parent)
    durable.drain()
    for each in run.children.filter(input__in=[1, 4]):
        cancel(each.pk)
    for number in 0, 2, 3:
        durable.drain()
        assert [each.input for each in run.children.filter(status="suspended")] == [number]
        signal(f"go:{number}")
    assert run.wait().result == 5
