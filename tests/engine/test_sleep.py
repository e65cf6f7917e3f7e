"""Sleep."""

import gc
import threading
import weakref
from datetime import UTC, date, datetime, timedelta

import pytest
from django.utils import timezone

from django_durable import get_run, signal, start, workflow
from django_durable.models import Run

MICROSECOND = timedelta(microseconds=1)


@pytest.mark.parametrize("duration", ["2h", timedelta(hours=2), 7_200_000])
def test_a_sleep_ends_at_its_wake_time_and_never_early(durable, duration):
    began = timezone.now()
    run = start(workflow(lambda ctx: ctx.sleep(duration, name="cool-off")))
    durable.advance(timedelta(hours=2) - MICROSECOND)
    sleep = run.checkpoints.get()
    assert (sleep.kind, sleep.name, sleep.status) == ("sleep", "cool-off", "sleeping")
    assert sleep.wake_at == began + timedelta(hours=2)
    durable.advance(MICROSECOND)
    assert (run.wait().status, run.checkpoints.get().status) == ("completed", "completed")


def test_a_sleeping_run_holds_no_lease_thread_or_memory(durable):
    class Local: ...

    locals_ = []

    @workflow
    def flow(ctx):
        local = Local()
        locals_.append(weakref.ref(local))
        ctx.sleep("1d")

    threads = set(threading.enumerate())
    run = start(flow)
    durable.drain()
    gc.collect()
    run.refresh_from_db()
    assert (run.status, run.lease, locals_[0]()) == ("suspended", None, None)
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    "when", [datetime(2040, 7, 1, 10, tzinfo=UTC), datetime(2040, 7, 1, 12), 2_224_749_600_000, 2_224_749_600_000.0]
)
def test_sleep_until_takes_a_datetime_a_naive_one_in_time_zone_or_epoch_milliseconds(durable, settings, when):
    settings.TIME_ZONE = "Europe/Paris"
    run = start(workflow(lambda ctx: ctx.sleep_until(when, name="launch")))
    with timezone.override("Asia/Tokyo"):
        durable.drain()
    assert run.checkpoints.get(name="launch").wake_at == datetime(2040, 7, 1, 10, tzinfo=UTC)


@pytest.mark.parametrize(
    ("when", "message"),
    [
        (2_224_749_600, "looks like epoch seconds. Pass milliseconds"),
        (2_224_749_600.5, "looks like epoch seconds"),
        (datetime.max, "would never end"),
        *[(value, "Pass a datetime") for value in (date(2040, 1, 1), "2040-01-01", None, True, float("nan"))],
    ],
)
def test_sleep_until_refuses_what_is_not_a_moment(durable, when, message):
    run = start(workflow(lambda ctx: ctx.sleep_until(when))).wait()
    assert run.error.startswith("ConfigError") and message in run.error
    assert not run.checkpoints.exists()


@pytest.mark.parametrize("changed", ["1s", "30d"])
def test_neither_a_replay_nor_new_code_moves_the_wake_time(durable, redeploy, changed):
    flow = workflow(name="flow")(lambda ctx: ctx.sleep("2h"))
    began = timezone.now()
    run = start(flow)
    durable.advance("1h")
    redeploy(flow)
    workflow(name="flow")(lambda ctx: ctx.sleep(changed))
    Run.objects.update(due_at=timezone.now())
    assert durable.drain() == 1
    durable.advance("5h")
    assert run.wait().ended_at == began + timedelta(hours=2)


def test_a_signal_does_not_wake_a_sleep(durable):
    run = start(workflow(lambda ctx: [ctx.sleep("1h"), ctx.wait_for_signal("go")]))
    durable.drain()
    assert not signal("go", 1).delivered
    assert durable.advance("59m") == 0
    assert get_run(run.id).status == "suspended"


def test_a_zero_or_elapsed_sleep_completes_in_the_same_pass(durable):
    now = timezone.now()

    @workflow
    def flow(ctx):
        ctx.sleep(0)
        ctx.sleep("0s")
        ctx.sleep_until(now)
        ctx.sleep_until(datetime(1960, 1, 1, tzinfo=UTC))

    run = start(flow)
    assert durable.drain() == 1
    assert [each.status for each in run.checkpoints.all()] == ["completed"] * 4


def test_sleeps_in_a_loop_are_separate(durable):
    began = timezone.now()
    run = start(workflow(lambda ctx: [ctx.sleep("1d") for _ in range(3)]))
    durable.advance("1w")
    assert [each.wake_at - began for each in run.checkpoints.all()] == [timedelta(days=n) for n in (1, 2, 3)]
