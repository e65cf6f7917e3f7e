"""Signals with a ttl."""

import io
import json

import pytest
from django.core.management import call_command

from django_durable import ConfigError, signal, start
from django_durable.models import BufferedSignal
from tests.helpers.outages import without_a_worker
from tests.helpers.shorthand import job


def plain(ctx):
    return ctx.wait_for_signal("t")


def branched(ctx):
    return ctx.parallel([lambda: plain(ctx)])[0]


both = pytest.mark.parametrize("wait", [plain, branched])


def prune():
    out = io.StringIO()
    call_command("durable", "prune", "--older-than", "30d", "--json", stdout=out)
    return json.loads(out.getvalue())["expired_signals"]


@both
@pytest.mark.parametrize(("later", "taken"), [("59m", "brief"), ("1h", "lasting")])
def test_a_signal_is_dropped_unless_a_wait_begins_in_time(durable, wait, later, taken):
    signal("t", "brief", ttl="1h"), signal("t", "lasting")
    durable.advance(later)
    assert job(wait).wait().result == taken


@both
def test_a_ttl_of_zero_is_for_a_wait_that_is_open_now(durable, wait):
    signal("t", "early", ttl=0)
    run = job(wait)
    durable.drain()
    signal("t", "now", ttl=0)
    assert run.wait().result == "now"


@both
@pytest.mark.parametrize("has_begun", [True, False])
def test_an_outage_loses_no_signal(durable, wait, has_begun):
    run = job(lambda ctx: [wait(ctx) for _ in range(3)])
    if has_begun:
        durable.drain()
    for number in range(3):
        signal("t", number, ttl="1m")
    without_a_worker(durable, "1d")
    assert prune() == 0
    assert run.wait().result == [0, 1, 2]


def test_a_run_that_was_asleep_by_its_own_choice_misses_the_signal(durable):
    run = job(lambda ctx: (ctx.sleep("1h"), plain(ctx))[1])
    durable.drain()
    signal("t", "missed", ttl="59m"), signal("t", "kept", ttl="61m")
    without_a_worker(durable, "1d")
    assert run.wait().result == "kept"


def test_an_expired_signal_does_not_win_a_race_for_a_later_one(durable):
    signal("t", ttl="1m"), signal("u"), signal("t")
    durable.advance("1h")
    run = job(lambda ctx: ctx.race({"t": lambda: plain(ctx), "u": lambda: ctx.wait_for_signal("u")})[0])
    assert run.wait().result == "u"


def test_an_expired_signals_key_stays_used_and_pruning_spares_the_others(durable):
    for token in "tu":
        signal(token, ttl="1m", idempotency_key="k")
    call_command("durable", "signal", "v", "--ttl", "1m", stdout=io.StringIO())
    signal("w", ttl="2h"), signal("x")
    durable.advance("1h")
    start("awaits", "t")
    durable.drain()
    assert prune() == 2
    assert [each.token for each in BufferedSignal.objects.all()] == ["w", "x"]
    assert all(signal(token, idempotency_key="k").duplicate for token in "tu")


def test_a_ttl_needs_a_unit(durable):
    with pytest.raises(ConfigError, match="has no unit"):
        signal("t", ttl=60)
