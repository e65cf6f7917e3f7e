"""A replay that would see something else than the first pass did is never let through."""

from dataclasses import dataclass
from functools import partial

import pytest
from django.core.management import CommandError, call_command

from django_durable import ConfigError, PayloadError, create_workflow, retry, signal, start, workflow
from django_durable.models import Run
from tests.app.models import Mark


@pytest.fixture
def adder(durable):
    """A workflow that adds up what fits `adder.schema`, until it gets 0."""

    @workflow
    def adder(ctx):
        total = 0
        while True:
            try:
                amount = ctx.wait_for_signal("amount", schema=adder.schema)
            except PayloadError:
                continue
            if not amount:
                return total
            total += amount

    return adder


@pytest.mark.parametrize(("first", "then", "total"), [(float, int, 3.5), (int, float, 2)])
def test_a_schema_that_changes_its_verdict_on_a_payload_blocks_the_run(durable, adder, first, then, total):
    adder.schema, run = first, start(adder)
    signal("amount", 1.5), signal("amount", 2)
    durable.drain()
    adder.schema = then
    with pytest.raises(CommandError):
        call_command("durable", "check")
    signal("amount", 0)
    assert (run.wait().status, 'The wait for "amount" at position 1 cannot be' in run.error) == ("blocked", True)
    adder.schema = first
    retry(run.id)
    assert run.wait().result == total


def test_a_run_of_the_first_format_meets_an_unrecorded_refusal_again(durable, adder):
    adder.schema, run = int, start(adder)
    signal("amount", 1.5)
    durable.drain()
    Run.objects.update(format=1)
    run.checkpoints.update(detail={"tokens": ["amount"]})
    signal("amount", 0)
    assert run.wait().result == 0


def test_a_run_that_a_payload_failed_goes_on_once_the_schema_is_mended(durable):
    schemas = [float, int]

    @workflow
    def strict(ctx):
        amount = ctx.wait_for_signal("amount", schema=schemas[-1])
        ctx.sleep("1s")
        return amount

    run = start(strict)
    signal("amount", 1.5)
    assert run.wait().status == "failed"
    schemas.pop()
    retry(run.id)
    durable.advance("1s")
    assert run.wait().result == 1.5


@dataclass
class Cart:
    items: list


@pytest.mark.parametrize(
    "call",
    [
        lambda ctx: ctx.step(lambda cart: cart.update(total=1), {}),
        lambda ctx: ctx.step(lambda cart: cart["items"].append(1), cart={"items": []}),
        lambda ctx: ctx.step(lambda cart: cart.items.append(1), Cart([])),
        lambda ctx: ctx.step(partial(lambda seen: seen.add(1), set())),
    ],
)
def test_the_kit_reports_a_step_that_changes_its_argument(durable, call):
    start(workflow(name="job")(call))
    with pytest.raises(ConfigError, match=r"changed its argument .* in place.*Return the new value"):
        durable.drain()


def test_the_kit_allows_changes_that_no_replay_loses(durable):
    calls = []

    @workflow
    def job(ctx):
        ctx.step(lambda spy: spy.append(1), calls)
        ctx.step(lambda row, sizes: row.save() or len(sizes), Mark(), [float("nan"), {"a": object()}])

    chain = create_workflow("chain").step("one", lambda state: state.steps.update(a=1))
    assert (start(job).wait().status, start(chain).wait().status, calls) == ("completed", "completed", [1])
