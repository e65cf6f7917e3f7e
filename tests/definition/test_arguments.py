"""A workflow takes ordinary arguments, and saved model instances."""

import json
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from io import StringIO

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils.functional import SimpleLazyObject

from django_durable import (
    ConfigError,
    Limit,
    PayloadError,
    StepError,
    create_workflow,
    get_run,
    signal,
    start,
    workflow,
)
from django_durable.models import Run
from tests.app.models import Mark
from tests.helpers.shorthand import job, marks


def key_of(row):
    return row.key


@pytest.fixture
def order(db):
    return Mark.objects.create(key="49.90")


@pytest.fixture
def fulfil():
    @workflow(name="ordinary")
    def fulfil(ctx, order: Mark, coupon: str | None, *, express: bool = False) -> list:
        return [ctx.step(key_of, order), coupon, express]

    return fulfil


def test_start_takes_the_functions_own_arguments(durable, fulfil, order):
    run = fulfil.start(order, "SPRING", express=True)
    assert run.input == get_run(run.id).input == {"order": order.pk, "coupon": "SPRING", "express": True}
    assert run.wait().result == ["49.90", "SPRING", True]
    assert async_to_sync(fulfil.astart)(coupon=None, order=order).wait().result == ["49.90", None, False]


def test_using_takes_the_options_of_start(durable, fulfil, order):
    starter = fulfil.using(run_id="order-1", subject=order, priority=50, queue="fast", delay="1h")
    run = starter.start(order, None)
    assert (run.id, run.subject, run.priority, run.queue) == ("order-1", order, 50, "fast")
    assert async_to_sync(starter.astart)(order, "ignored").input["coupon"] is None
    assert durable.drain() == 0


def test_the_function_the_command_and_the_route_take_a_dict_by_name(durable, fulfil, order, admin_client):
    given = {"order": order.pk, "coupon": "SPRING"}
    start(fulfil, {**given, "order": order})
    call_command("durable", "start", "ordinary", json.dumps(given), stdout=StringIO())
    admin_client.post("/durable/runs/", {"workflow": "ordinary", "input": given}, content_type="application/json")
    assert [run.wait().result for run in Run.objects.all()] == [["49.90", "SPRING", False]] * 3


def test_wrong_arguments_are_refused_before_anything_is_stored(durable, fulfil, order, admin_user):
    with pytest.raises(ConfigError, match=r"takes order, coupon, express.*missing a required argument: 'coupon'"):
        fulfil.start(order)
    for input, words in [
        (order, "dict by name"),
        ({"order": order}, "lacks 'coupon'"),
        ({"order": order, "coupon": None, "fast": True}, "has 'fast'"),
        ({"order": order, "coupon": 5}, "argument 'coupon'"),
        ({"order": admin_user, "coupon": None}, "neither a app.Mark nor"),
        ({"order": "seven", "coupon": None}, "neither a app.Mark nor"),
        ({"order": Mark(pk=5), "coupon": None}, "not saved"),
    ]:
        with pytest.raises(PayloadError, match=words):
            start(fulfil, input)
    assert not Run.objects.exists()


def test_a_workflow_that_can_take_one_argument_keeps_that_as_its_input(durable):
    @workflow
    def pair(ctx, first=1, second=2):
        return [first, second]

    runs = [start(pair, {"first": 5}), pair.start(5), pair.start(), pair.start(None), pair.start(second=Decimal(3))]
    assert [run.input for run in runs] == [{"first": 5}, 5, None, {"first": None}, {"second": "3"}]
    assert [run.wait().result for run in runs] == [[{"first": 5}, 2], [5, 2], [1, 2], [None, 2], [1, "3"]]


def test_variable_and_positional_only_parameters(durable):
    @workflow
    def total(ctx, first: int, second: int, /, *more: Decimal, **named: Decimal):
        return first + second + sum(more) + sum(named.values())

    assert total.start(1, 2, "0.5", "0.25", self="1").wait().result == "4.75"


def test_children_maps_calls_and_continuing_take_arguments_too(durable, fulfil, order):
    @workflow
    async def awaiting(ctx, order: Mark):
        return await (await ctx.start_child(fulfil, order, "async", express=True)).wait()

    @workflow
    def parent(ctx, order: Mark, round: int):
        if round == 1:
            ctx.continue_as_new(order, round=2)
        return [
            ctx.start_child(fulfil, order, None).wait(),
            ctx.start_child("ordinary", input={"order": order, "coupon": "named"}).wait(),
            ctx.start_child(awaiting, order).wait(),
            *ctx.map(fulfil, [{"order": order, "coupon": "mapped"}]),
            fulfil(ctx, order, "called", express=True),
        ]

    assert [each[1] for each in parent.start(order, 1).wait().result] == [None, "named", "async", "mapped", "called"]


def test_a_limits_key_gets_the_arguments(durable, order):
    @workflow(limit=Limit("by order", concurrency=1, key=lambda order, note: order.key))
    def limited(ctx, order: Mark, note: str):
        ctx.sleep("1h")

    runs = [limited.start(order, "first"), limited.start(order, note="second")]
    durable.drain()
    assert [get_run(run.id).status for run in runs] == ["suspended", "pending"]


def test_a_deploy_may_add_a_default_but_a_missing_argument_blocks_the_run(durable, redeploy):
    old = workflow(name="job")(lambda ctx, first, second: None)
    run = old.start(1, 2)
    redeploy(old)
    needs_more = workflow(name="job")(lambda ctx, first, second, third: None)
    assert run.wait().status == "blocked" and "lacks 'third'" in run.error
    redeploy(needs_more)
    workflow(name="job")(lambda ctx, first, second=0, third=3: [first, second, third])
    durable.advance("1m")
    assert run.wait().result == [1, 2, 3]


def test_an_instance_and_a_decimal_outlast_a_killed_worker(worker, gate):
    order = Mark.objects.create(key="49.90")
    run = start("prices_at_gate", {"order": order, "gate": gate.path, "express": True})
    first = worker(durable={"LEASE": "1s"})
    gate.reached()
    first.kill()
    gate.open()
    worker()
    assert run.wait("45s").result == f"99.80 for {order.pk}, express: True"


@dataclass(frozen=True)
class Basket:
    orders: list[Mark]


def test_an_instance_may_be_an_input_a_result_or_a_payload_at_any_depth(durable, order):
    def body(ctx, basket):
        found = [basket.orders[0], ctx.step(Mark.objects.first), ctx.wait_for_signal("t")["rows"][0]]
        assert all(isinstance(each, Mark) and each == order and each.pk == each.id == order.pk for each in found)
        return ctx.step(lambda basket: [type(each) is Mark and each.key for each in basket.orders], Basket(found))

    run = job(body, Basket([order]))
    signal("t", {"rows": (order,)})
    assert (run.wait().result, run.input) == (["49.90"] * 3, {"orders": [order.pk]})


@pytest.mark.parametrize(
    "use", [lambda row: row.key, lambda row: f"{row}", lambda row: row.save(), lambda row: setattr(row, "key", "x")]
)
def test_using_more_than_its_key_in_workflow_code_is_stopped(durable, order, use):
    run = job(lambda ctx, row: [ctx.step(key_of, row), use(row)], order).wait()
    assert run.status == "blocked" and "uses a model instance outside a step" in run.error
    assert run.error.startswith("tests/") and marks() == ["49.90"]


def test_reading_a_field_in_an_async_workflow_is_stopped_too(durable, order):
    async def body(ctx, row):
        return row.key

    assert "uses a model instance outside a step" in job(body, order).wait().error


def rename(row, key):
    row.key = key
    row.save()


async def key_in_async_step(row):
    return row.key


def test_every_step_gets_the_row_afresh_however_it_is_passed(durable, order):
    def body(ctx, row):
        keys = []
        for number, read in enumerate(
            [partial(key_of, row), row.__str__, lambda: row.key, lambda: key_in_async_step(row)]
        ):
            ctx.step(rename, row, key=str(number))
            keys.append(ctx.step(read))
        ctx.step(lambda: rename(row, "through a closure"))
        return [*keys, ctx.step(key_of, row=row), ctx.step(row.delete)[0]]

    assert job(body, order).wait().result == ["0", "1", "2", "3", "through a closure", 1]


def test_the_rows_of_one_step_are_loaded_together(durable):
    rows = Mark.objects.bulk_create(Mark(key=str(number)) for number in range(50))
    run = job(lambda ctx, rows: ctx.step(lambda rows: [each.key for each in rows], rows), rows)
    with CaptureQueriesContext(connection) as queries:
        assert len(run.wait().result) == 50
    assert sum("app_mark" in (each["sql"] or "") for each in queries) == 1


def test_an_attempt_whose_row_is_gone_fails_with_does_not_exist(durable, order):
    def body(ctx, row):
        try:
            ctx.step(key_of, row)
        except StepError as error:
            return error.is_a(Mark.DoesNotExist)

    run = job(body, order)
    order.delete()
    assert run.wait().result is True


def test_a_step_that_changes_a_list_of_instances_is_still_stopped(durable, order):
    job(lambda ctx, rows: ctx.step(lambda rows: rows.clear(), rows), [order])
    with pytest.raises(ConfigError, match="changed its argument 1 in place"):
        durable.drain()


@pytest.mark.django_db(databases=["default", "other"])
def test_an_instance_keeps_its_database(durable, order):
    elsewhere = Mark.objects.using("other").create(pk=order.pk, key="elsewhere")
    run = job(lambda ctx, rows: [ctx.step(key_of, each) for each in rows], [order, elsewhere])
    assert run.wait().result == ["49.90", "elsewhere"]


def test_a_requests_lazy_user_and_a_builders_input_are_instances_too(durable, admin_user):
    chain = create_workflow("chain", input=User).step("name", lambda state: state.input.username)
    assert chain.start(SimpleLazyObject(lambda: admin_user)).wait().result == "admin"


def test_a_step_that_changes_a_row_without_saving_it_is_stopped(durable, order):
    job(lambda ctx, row: [ctx.step(setattr, row, "key", "new"), ctx.step(row.save)], order)
    with pytest.raises(ConfigError, match=rf"changed the key of app\.Mark {order.pk}, without saving it"):
        durable.drain()


def test_a_lambda_loads_only_the_rows_that_it_uses(durable):
    rows = Mark.objects.bulk_create(Mark(key=str(number)) for number in range(50))
    run = job(lambda ctx, rows: ctx.step(lambda: rows[7].key), rows)
    with CaptureQueriesContext(connection) as queries:
        assert run.wait().result == "7"
    assert [each["sql"].endswith(f"({rows[7].pk})") for each in queries if "app_mark" in (each["sql"] or "")] == [True]


def test_none_is_given_to_a_child_that_can_take_it(durable):
    @workflow
    def optional(ctx, coupon: str | None = "SPRING"):
        return coupon

    @workflow
    def defaulted(ctx, coupon: str = "SPRING"):
        return coupon

    run = job(lambda ctx: [ctx.start_child(each, None).wait() for each in (optional, defaulted)])
    assert run.wait().result == [None, "SPRING"]
