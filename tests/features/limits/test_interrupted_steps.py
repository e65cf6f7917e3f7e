"""A limited step that a crash has interrupted is finished, even if its branch loses before its next turn."""

from functools import partial

import pytest

from django_durable import Limit, signal, step
from django_durable.features.limits.models import LimitTicket
from django_durable.models import BufferedSignal, Run
from tests.helpers.shorthand import job


@pytest.fixture
def calls():
    return []


@pytest.fixture
def book(calls):
    @step(limit=Limit("bookings", rate="1/h"))
    def book(who):
        calls.append(who)
        if who == "crashes" and calls.count(who) == 1:
            raise KeyboardInterrupt

    return book


def race(ctx, book, who):
    return ctx.race({"stop": partial(ctx.wait_for_signal, "stop"), "book": partial(ctx.step, book, who)})[0]


@pytest.mark.parametrize("waits_first", [False, True])
@pytest.mark.parametrize("loses_while_suspended", [False, True])
def test_it_waits_for_another_turn(durable, book, calls, waits_first, loses_while_suspended):
    run = job(lambda ctx: (waits_first and ctx.step(book, "first"), race(ctx, book, "crashes"))[1])
    with pytest.raises(KeyboardInterrupt):
        durable.advance("90m")
    if loses_while_suspended:
        durable.drain()
    signal("stop")
    BufferedSignal.objects.update(sent_at=0)
    durable.drain()
    assert calls.count("crashes") == 1
    durable.advance("2h")
    assert (run.wait().result, calls.count("crashes")) == ("stop", 2)
    assert {each.status for each in run.checkpoints.all()} == {"completed"}


def test_one_that_was_still_in_the_queue_is_cancelled(durable, book, calls):
    run = job(lambda ctx: (ctx.step(book, "first"), race(ctx, book, "second"))[1])
    durable.drain()
    Run.objects.update(crashes=1)
    signal("stop")
    assert (run.wait().result, calls) == ("stop", ["first"])
    assert not LimitTicket.objects.filter(state="waiting").exists()


def test_so_is_one_that_the_run_first_reaches_after_a_crash(durable, book, calls):
    run = job(lambda ctx: (ctx.step(book, "first"), race(ctx, book, "second"))[1])
    Run.objects.update(crashes=1)
    durable.drain()
    signal("stop")
    assert (run.wait().result, calls) == ("stop", ["first"])


def test_so_is_one_whose_run_was_blocked_meanwhile(durable, book, calls):
    names = ["first"]
    run = job(lambda ctx: (ctx.step(book, names[0]), race(ctx, book, "second"))[1])
    durable.drain()
    names[0] = "changed"
    signal("stop")
    assert run.wait().status == "blocked"
    names[0] = "first"
    durable.advance("5m")
    assert (run.wait().result, calls) == ("stop", ["first"])
