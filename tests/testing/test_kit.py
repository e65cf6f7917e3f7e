"""The test kit."""

import threading
import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial
from zoneinfo import ZoneInfo

import pytest
from django.db import transaction
from django.utils import timezone
from time_machine import travel

from django_durable import ConfigError, signal, start, step, workflow
from django_durable.testing import Harness

NEW_YEAR = datetime(2031, 1, 1, tzinfo=UTC)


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


@pytest.mark.parametrize("continues", [False, True])
def test_runs_that_are_due_at_one_instant_go_in_the_order_of_their_starts(durable, continues):
    names, woke = list("qwertyuiop"), []

    @workflow
    def waits(ctx, name, continues):
        ctx.wait_for_signal(f"{name} {continues}")
        if continues:
            return ctx.continue_as_new(name, False)
        return ctx.step(woke.append, name)

    for name in names:
        waits.start(name, continues)
    durable.drain()
    # Waking a run moves its row on PostgreSQL, so this leaves the rows in another order.
    for name in reversed(names if continues else []):
        signal(f"{name} True"), durable.drain()
    for name in sorted(names):
        signal(f"{name} False")
    durable.drain()
    assert woke == names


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


def naps_twice():
    @workflow
    def dozes(ctx):
        ctx.sleep("1h"), ctx.sleep("1h")
        return ctx.now()

    return start(dozes)


@pytest.mark.parametrize("tick", [False, True])
def test_advance_goes_on_from_where_the_time_machine_fixture_moved(durable, time_machine, tick):
    for year in (2041, 2031):
        time_machine.move_to(NEW_YEAR.replace(year=year), tick=tick)
        durable.advance("1d")
        assert timezone.now().date() == date(year, 1, 2)
    run = naps_twice()
    durable.advance("2h")
    assert run.wait().result.startswith("2031-01-02T02:0")


def test_a_travel_inside_the_kit_is_advanced_and_then_undone(durable):
    before = timezone.now()
    with travel(NEW_YEAR, tick=False):
        run = naps_twice()
        durable.advance("2h")
        assert (run.wait().result, timezone.now()) == ("2031-01-01T02:00:00Z", NEW_YEAR + timedelta(hours=2))
    assert timezone.now() == before


def test_a_travel_that_began_inside_the_kit_outlives_it(db, time_machine):
    with Harness():
        time_machine.move_to(NEW_YEAR, tick=False)
    time_machine.shift(60)
    assert timezone.now() == NEW_YEAR + timedelta(minutes=1)


@pytest.mark.time_machine(NEW_YEAR)
def test_a_traveller_around_the_kit_sets_the_date_and_moving_it_is_explained(durable, time_machine):
    durable.advance("1d")
    assert timezone.now().date() == date(2031, 1, 2)
    time_machine.shift(timedelta(days=1))
    with pytest.raises(ConfigError, match=r"hides it.*Harness\(at="):
        durable.advance("1d")


def test_advance_explains_a_clock_that_something_else_holds(durable, monkeypatch):
    held = time.time_ns()
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match=r"cannot move the clock.*Harness\(at="):
        patch.setattr(time, "time_ns", lambda: held)
        durable.advance("1h")


@pytest.mark.parametrize(
    ("at", "utc"),
    [
        (datetime(2031, 1, 1, 9, 0, 0, 123457, UTC), "2031-01-01T09:00:00.123457Z"),
        (datetime(2031, 1, 1, 9, tzinfo=ZoneInfo("Europe/Paris")), "2031-01-01T08:00Z"),
        (datetime(2031, 1, 1, 9), "2031-01-01T00:00Z"),
        (date(2001, 1, 2), "2001-01-01T15:00Z"),
        (" 2031-01-02 ", "2031-01-01T15:00Z"),
        ("2031-01-01 09:00", "2031-01-01T00:00Z"),
        ("2031-01-01T09:00Z", "2031-01-01T09:00Z"),
    ],
    ids=str,
)
def test_at_pins_the_date_and_leaves_the_time_zone_alone(db, settings, at, utc):
    settings.TIME_ZONE = "Asia/Tokyo"
    with Harness(at=at) as durable:
        assert (timezone.now(), time.tzname[0]) == (datetime.fromisoformat(utc), "JST")
        run = naps_twice()
        durable.advance("2h")
        assert datetime.fromisoformat(run.wait().result) == datetime.fromisoformat(utc) + timedelta(hours=2)


@pytest.mark.parametrize("at", ["tomorrow", "", "2031-02-30", 1_900_000_000, True, timedelta(1), date.min, date.max])
def test_a_bad_at_is_refused_with_the_valid_forms(at):
    with pytest.raises(ConfigError, match="Use a datetime, a date, or ISO 8601"):
        Harness(at=at)
