"""Cron."""

import threading
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from django_durable import ConfigError, instants, tick, workflow
from django_durable.definition.cron import Cron
from django_durable.features.schedules import firing
from django_durable.models import Run
from django_durable.testing import Harness
from tests.helpers.processes import eventually, in_thread


def fired(cron, since, duration, zone=None):
    """The UTC times at which a schedule's runs took their first step."""
    workflow(name="job", cron=cron, timezone=zone)(lambda ctx: ctx.step(lambda: f"{timezone.now():%d %H:%M}"))
    with time_machine.travel(datetime.fromisoformat(since).timestamp(), tick=False), Harness() as durable:
        durable.advance(duration)
    return [run.result for run in Run.objects.order_by("created_at")]


def test_advance_fires_each_occurrence_at_its_own_moment(db):
    assert fired("0 9 * * 1-5", "2030-01-03T09:30Z", "5d") == ["04 09:00", "07 09:00", "08 09:00"]


def test_the_default_zone_is_the_projects(db, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    assert fired(" @Daily ", "2030-01-01T00:00Z", "2d") == ["01 15:00", "02 15:00"]


@pytest.mark.parametrize(
    ("cron", "since", "duration", "times"),
    [
        ("30 2 * * *", "2030-03-30T00:00Z", "3d", ["30 01:30", "31 01:00", "01 00:30"]),
        ("30 2 * * *", "2030-10-26T00:00Z", "3d", ["26 00:30", "27 00:30", "28 01:30"]),
        ("30 * * * *", "2030-10-26T23:00Z", "4h", ["26 23:30", "27 00:30", "27 01:30", "27 02:30"]),
        ("0 30 2 * * *", "2027-03-27T00:00Z", "3d", ["27 01:30", "28 01:00", "29 00:30"]),
        ("0 30 2 * * *", "2027-10-30T00:00Z", "3d", ["30 00:30", "31 00:30", "01 01:30"]),
    ],
    ids=["skipped hour", "repeated hour", "hourly through the repeated hour", "skipped, of six", "repeated, of six"],
)
def test_a_daylight_saving_change_neither_drops_nor_doubles_a_run(db, cron, since, duration, times):
    assert fired(cron, since, duration, "Europe/Paris") == times


def test_after_downtime_only_the_latest_occurrence_starts_if_the_workflow_takes_no_time(db):
    @workflow(cron="@hourly")
    def job(ctx):
        return ctx.now().hour

    for moment in ("00:10", "05:59", "05:59"):
        with time_machine.travel(datetime.fromisoformat(f"2030-01-01T{moment}Z").timestamp()), Harness() as durable:
            durable.drain()
    assert [(run.id, run.result) for run in Run.objects.all()] == [("job@2030-01-01T05:00:00Z", 5)]


def test_a_pruned_occurrence_does_not_start_again(durable):
    workflow(name="job", cron="@daily")(lambda ctx: None)
    durable.advance("1d")
    assert Run.objects.all().delete()[0] == 1
    assert tick() == 0


def test_three_pollers_start_one_run_for_each_occurrence_across_a_change_of_the_clocks(transactional_db):
    workflow(name="job", cron="*/30 * * * *", timezone="Europe/Paris")(lambda ctx: None)
    first, together = datetime(2030, 10, 26, 23, 1, tzinfo=UTC), threading.Barrier(3)

    def poll():
        for step in range(17):
            together.wait()
            firing.fire(instants.from_datetime(first + timedelta(minutes=15 * step)))

    for each in [in_thread(poll) for _ in range(3)]:
        each.result()
    assert Run.objects.count() == 8


def test_three_real_workers_need_nothing_else(worker):
    for _ in range(3):
        worker("--poll-interval", "1h", env={"TEST_CRON": "* * * * * *"})
    completed = Run.objects.filter(status="completed")
    eventually(lambda: completed.count() >= 4)
    seconds = [run.result for run in completed]
    assert len(set(seconds)) == len(seconds)


@pytest.mark.parametrize(
    "options",
    [{"cron": "daily"}, {"cron": "61 * * * *"}, {"cron": "0 0 30 2 *"}, {"cron": ""}, {"timezone": "UTC"}]
    + [{"cron": "@daily", "timezone": zone} for zone in ("Mars/Base", "../etc", "", 2)],
)
def test_a_bad_schedule_is_refused_at_definition(options):
    with pytest.raises(ConfigError):
        workflow(name="job", **options)(lambda ctx: None)


@given(
    st.sampled_from(["30 2 * * *", "*/20 * * * *", "0 1-3 * * *", "0 0 * * 0"]),
    st.sampled_from(["Europe/Paris", "Australia/Lord_Howe", "America/Santiago"]),
    st.sampled_from(["2030-03-31", "2030-04-06", "2030-09-08", "2030-10-05", "2030-10-27"]),
    st.integers(-86_400, 86_400),
)
def test_the_latest_and_the_next_occurrence_enclose_any_moment(expression, zone, day, seconds):
    cron = Cron(expression, zone)
    moment = instants.from_datetime(datetime.fromisoformat(f"{day}T00:00Z")) + seconds * instants.SECOND
    assert cron.latest(moment) <= moment < cron.after(moment) == cron.after(cron.latest(moment))
