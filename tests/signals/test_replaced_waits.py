"""A wait that has lost its token does not time out, however its deadline is written."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from django_durable import SignalTimeoutError, cancel, get_run, retry, signal, start, workflow


def with_timeout(ctx):
    try:
        return ctx.wait_for_signal("keep", timeout="30d")
    except SignalTimeoutError:
        return "deleted"


def of_several(ctx):
    try:
        return ctx.wait_for_any({"a": "keep", "b": ctx.run_id}, timeout="30d")[1]
    except SignalTimeoutError:
        return "deleted"


def in_a_branch(ctx):
    return ctx.parallel([lambda: with_timeout(ctx), ctx.now])[0]


def in_a_race(ctx):
    return ctx.race({"kept": lambda: ctx.wait_for_signal("keep"), "late": lambda: ctx.sleep("30d")})[1] or "deleted"


async def with_asyncio(ctx):
    try:
        async with asyncio.timeout(30 * 86400):
            return await ctx.wait_for_signal("keep")
    except TimeoutError:
        return "deleted"


def against_another_wait(ctx):
    def late():
        with suppress(SignalTimeoutError):
            ctx.wait_for_signal(ctx.run_id, timeout="30d")

    return ctx.race({"kept": lambda: ctx.wait_for_signal("keep"), "late": late})[1] or "deleted"


FORMS = [with_timeout, of_several, in_a_branch, in_a_race, with_asyncio, against_another_wait]


@pytest.fixture
def replaced(durable, fn):
    """The first of two runs that wait on one token. The second has taken the user's signal."""
    first = start(workflow(name="delete_account")(fn))
    durable.drain()
    second = start("delete_account")
    durable.drain(), signal("keep", "kept"), durable.advance("400d")
    assert second.wait().result == "kept"
    return get_run(first.pk)


@pytest.mark.parametrize("fn", FORMS)
def test_it_is_blocked_at_its_deadline_and_says_why(replaced):
    assert replaced.status == "blocked" and "lost its token to run" in replaced.error
    assert cancel(replaced.pk) and get_run(replaced.pk).status == "cancelled"


@pytest.mark.parametrize("fn", FORMS)
@pytest.mark.parametrize("answer", ["kept", "deleted"])
def test_a_retry_makes_it_wait_its_whole_time_again(durable, replaced, answer):
    assert retry(replaced.pk)
    durable.advance("29d")
    assert get_run(replaced.pk).status == "suspended"
    if answer == "kept":
        signal("keep", "kept")
    durable.advance("1d")
    assert replaced.wait().result == answer


def test_a_late_signal_for_another_branch_does_not_let_the_timer_fire(durable):
    @workflow
    def races(ctx):
        keep, own = (lambda: ctx.wait_for_signal("keep")), (lambda: ctx.wait_for_signal(ctx.run_id))
        return ctx.race({"kept": keep, "own": own, "late": lambda: ctx.sleep("30d")})[0]

    first = start(races)
    durable.drain(), start(races), durable.drain()
    with time_machine.travel(timezone.now() + timedelta(days=31)):
        signal(first.pk), durable.drain()
    assert get_run(first.pk).status == "blocked"
