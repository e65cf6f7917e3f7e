"""The test kit."""

import threading
from datetime import timedelta
from decimal import Decimal
from functools import partial

import pytest
from django.db import transaction
from django.utils import timezone

from django_durable import ConfigError, start, step, workflow
from django_durable.testing import Harness


@step(retries=2)
def charge(amount) -> Decimal:
    raise AssertionError("The real step ran.")


def test_advance_fires_each_timer_at_its_own_moment_in_order_in_this_thread(durable):
    began, woke = timezone.now(), []

    @workflow
    def ticks(ctx, hours: int):
        for _ in range(2):
            ctx.sleep(f"{hours}h")
            ctx.step(lambda: woke.append(((timezone.now() - began) / timedelta(hours=1), threading.get_ident())))

    start(ticks, 3), start(ticks, 2)
    assert (durable.drain(), woke) == (2, [])
    durable.advance("3d")
    assert woke == [(hour, threading.get_ident()) for hour in (2, 3, 4, 6)]
    assert timezone.now() - began == timedelta(days=3)


@pytest.mark.parametrize("atomic", [False, True])
def test_on_commit_callbacks_run_after_each_step(durable, atomic):
    heard = []

    @workflow
    def job(ctx):
        ctx.step(step(atomic=atomic)(lambda: transaction.on_commit(lambda: heard.append("committed"))))
        return ctx.step(lambda: list(heard))

    assert start(job).wait().result == heard == ["committed"]


@pytest.mark.parametrize("form", [lambda ctx: ctx.step(charge, 5), lambda ctx: ctx.step(partial(charge, 5))])
def test_a_stub_keeps_the_steps_type_and_records_its_calls(durable, form):
    stub = durable.stub(charge, returns="1.5")
    assert start(workflow(name="job")(lambda ctx: form(ctx) * 2)).wait().result == "3.0"
    stub.assert_called_once_with(5)


def test_a_stub_that_raises_is_retried_as_the_step_would_be(durable):
    with pytest.raises(ConfigError, match="not an exception"):
        durable.stub(charge, raises="down")
    stub = durable.stub(charge, raises=ConnectionError("down"))
    run = start(workflow(name="job")(lambda ctx: ctx.step(charge, 5)))
    with pytest.raises(TimeoutError, match="Advance the clock"):
        run.wait()
    durable.advance("1m")
    assert ("ConnectionError: down" in run.wait().error, stub.call_count) == (True, 3)


def test_leaving_the_harness_restores_the_clock(db):
    with Harness() as durable:
        durable.advance("1000d")
        moved = timezone.now()
    assert moved - timezone.now() > timedelta(days=999)
    with pytest.raises(ConfigError, match="not active"):
        durable.drain()
