"""What a schedule makes up for after downtime, and after a clock that ran ahead."""

from datetime import UTC, datetime, timedelta

import pytest
import time_machine

from django_durable import ConfigError, bounds, schedule, signal, start, workflow
from django_durable.db import clock
from django_durable.features.children import store as children_store
from django_durable.features.schedules import store
from django_durable.models import Run, Schedule
from django_durable.runs import clock_jumps
from django_durable.testing import Harness

BEGIN = datetime(2030, 1, 1, 12, tzinfo=UTC)


def at(days, do=lambda: None):
    """Have a worker look once, so many days after the beginning."""
    with time_machine.travel(BEGIN + timedelta(days=days)), Harness() as durable:
        do()
        clock_jumps.recover_if_set_back()
        durable.drain()


@pytest.fixture(params=["in code", "cron", "every"])
def daily(request, db):
    """Schedule a daily workflow that takes its time. Returns the list of the days that it has run for."""

    def begin(overlap="allow", waits=False):
        days = []

        def invoice(ctx, due: datetime):
            ctx.step(days.append, due.day)
            if waits:
                ctx.wait_for_signal("sent")

        if request.param == "in code":
            workflow(cron="0 12 * * *", overlap=overlap)(invoice)
            at(0)
        else:
            timing = {"cron": "0 12 * * *"} if request.param == "cron" else {"every": "1 day"}
            at(0, lambda: schedule("invoice", workflow(invoice), overlap=overlap, **timing))
        return days

    return begin


def test_a_workflow_that_takes_the_time_gets_every_missed_occurrence_oldest_first(daily):
    days = daily()
    at(3.5), at(3.6)
    assert days == [2, 3, 4]


def test_only_the_latest_are_made_up_for_and_the_log_says_so(daily, monkeypatch, caplog):
    monkeypatch.setattr(bounds, "MISSED_OCCURRENCES", 4)
    days = daily()
    at(9.5)
    assert days == [7, 8, 9, 10] and caplog.text.count("Those before 2030-01-07 12:00:00 UTC are not started") == 1


def test_with_overlap_skip_the_missed_occurrences_go_one_after_another(daily):
    days = daily("skip", waits=True)
    at(3.1)
    for expected in [2], [2, 3], [2, 3, 4]:
        at(3.2)
        assert days == expected
        at(3.2, lambda: signal("sent"))


def test_with_overlap_skip_what_comes_while_it_catches_up_is_skipped(daily):
    days = daily("skip", waits=True)
    at(2.1)
    for day in 3.6, 5.1, 6.1:
        at(day, lambda: signal("sent")), at(day)
    assert days == [2, 3, 7]


def test_what_falls_in_a_pause_is_not_made_up_for(daily):
    days = daily()

    def pause(paused):
        store.set_paused(Schedule.objects.get(), paused)

    at(0.1, lambda: pause(True)), at(3, lambda: pause(False)), at(4.1)
    assert days == [5]


def test_it_goes_on_after_the_clock_has_run_ahead_and_been_set_back(db):
    workflow(name="in_code", cron="@daily")(lambda ctx: None)
    at(0, lambda: schedule("timed", "quick", every="1 day"))
    at(30), at(0.1), at(1.2)
    assert sorted(run.pk[:16] for run in Run.objects.filter(created_at__lt=BEGIN + timedelta(days=2))) == [
        "in_code@2030-01-",
        "timed@2030-01-02",
    ]


def test_setting_a_schedule_again_leaves_a_pause_alone_unless_it_says_otherwise(durable, run_it):
    schedule("s", "quick", every="1h")
    run_it("schedules pause s")
    assert schedule("s", "quick", every="1h").paused and schedule("s", "quick", every="2h").next_at is None
    assert run_it("schedules set s quick --every 3h --json")["paused"]
    assert schedule("s", "quick", every="2h", paused=False).next_at is not None


@pytest.mark.parametrize("cron", ["*/90 * * * *", "0 */36 * * *", "0 0 */45 * *", "*/61 * * * * *", "0-59/90 * * * *"])
def test_a_step_that_is_longer_than_its_field_is_refused(db, cron):
    with pytest.raises(ConfigError, match="every="):
        schedule("s", "quick", cron=cron)
    with pytest.raises(ConfigError, match="every="):
        workflow(cron=cron)(lambda ctx: None)


def test_a_held_child_that_was_released_while_the_clock_ran_ahead_is_due_again(db):
    child = start("quick")
    start("quick", delay="12h")
    Run.objects.filter(pk=child.pk).update(due_at=None)
    ahead = clock.now() + 86_400 * 10**6
    children_store.release([child.pk], ahead), clock_jumps.recover(ahead)
    assert [run.pk for run in Run.objects.due(clock.now())] == [child.pk]
