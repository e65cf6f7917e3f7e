"""schedule(), unschedule() and overlap."""

import threading
from datetime import UTC, datetime, timedelta, timezone
from unittest.mock import Mock
from zoneinfo import ZoneInfo

import pytest
import time_machine
from asgiref.sync import async_to_sync
from django.db import OperationalError, connection, transaction

from django_durable import (
    ConfigError,
    Limit,
    PayloadError,
    aschedule,
    aunschedule,
    bounds,
    cancel,
    create_workflow,
    db,
    hooks,
    instants,
    schedule,
    start,
    tick,
    unschedule,
    workflow,
)
from django_durable.features.schedules import firing
from django_durable.features.schedules import store as schedule_store
from django_durable.features.schedules.job import ScheduleJob
from django_durable.models import Run, Schedule
from django_durable.runs import claims
from django_durable.runs import store as run_store
from django_durable.runs.periodic_jobs import PeriodicJob, WorkerState
from django_durable.testing import Harness
from tests.helpers.processes import eventually, in_thread, open_transaction
from tests.helpers.queries import statements

BEGAN = datetime(2030, 1, 1, 0, 10, tzinfo=UTC)


@pytest.fixture
def durable(db):
    with Harness(at=BEGAN) as harness:
        yield harness


@pytest.fixture(autouse=True)
def job(own_workflows):
    return workflow(name="job")(lambda ctx, value=None: value)


def started():
    return [run.id.replace("2030-01-", "") for run in Run.objects.order_by("created_at", "id")]


def after(duration):
    """As after downtime: the clock jumps, and nothing is fired on the way."""
    return time_machine.travel(duration, tick=False)


def overdue(count, name="job", prefix="s"):
    rows = [Schedule(id=f"{prefix}{each}", workflow=name, every=timedelta(days=1)) for each in range(count)]
    for row in rows:
        row.next_at = db.now() - instants.SECOND
    Schedule.objects.bulk_create(rows)


def test_an_interval_first_fires_one_interval_after_it_was_made(durable, job, admin_user):
    made = schedule("sync", job, {"b": 1, "a": 2}, every="1h", subject=admin_user)
    assert (made.id, made.input, made.next_at) == ("sync", {"b": 1, "a": 2}, BEGAN + timedelta(hours=1))
    durable.advance("150m")
    assert started() == ["sync@01T01:10:00Z", "sync@01T02:10:00Z"]
    assert [run.result for run in Run.objects.for_subject(admin_user)] == [{"b": 1, "a": 2}] * 2
    assert (unschedule("sync"), unschedule("sync")) == (True, False)
    assert (durable.advance("1d"), Run.objects.count()) == (0, 2)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", ZoneInfo("Asia/Tokyo"), None])
def test_a_cron_fires_in_its_zone_or_the_projects(durable, settings, zone):
    settings.TIME_ZONE = "UTC" if zone else "Asia/Tokyo"
    schedule("daily", "job", cron=" @Daily ", timezone=zone)
    durable.advance("2d")
    assert started() == ["daily@01T15:00:00Z", "daily@02T15:00:00Z"]


def test_with_no_input_a_workflow_that_needs_one_gets_the_occurrence_or_none(durable):
    @workflow
    def timed(ctx, due: datetime):
        return due.hour

    @workflow
    def optional(ctx, key: int | None):
        return [key]

    schedule("a", timed, cron="@hourly"), schedule("b", optional, cron="@hourly")
    durable.advance("1h")
    assert [run.result for run in Run.objects.order_by("id")] == [1, [None]]


def test_setting_it_again_does_not_postpone_it_and_a_new_timing_does(durable):
    for value, every in [(1, "1h"), (1, "60m"), (2, timedelta(hours=1))]:
        assert schedule("s", "job", value, every=every).next_at == BEGAN + timedelta(hours=1)
        durable.advance("20m")
    assert [run.result for run in Run.objects.all()] == [2]
    assert schedule("s", "job", every="2h").next_at == BEGAN + timedelta(hours=3)


def test_setting_it_again_while_it_is_overdue_loses_no_occurrence(durable):
    schedule("s", "job", cron="@hourly")
    with after(timedelta(hours=1)):
        schedule("s", "job", "new", cron="@hourly")
        assert (tick(), started()) == (1, ["s@01T01:00:00Z"])


def test_what_falls_in_a_pause_never_starts(durable):
    assert schedule("s", "job", cron="@hourly", paused=True).next_at is None
    durable.advance("3h")
    schedule("s", "job", cron="@hourly", paused=False)
    durable.advance("1h")
    assert started() == ["s@01T04:00:00Z"]


def test_a_schedule_in_code_that_is_resumed_after_downtime_has_missed_nothing(durable):
    workflow(name="hourly", cron="@hourly")(lambda ctx: None)
    schedule_store.set_paused(schedule_store.in_code()[0], True)
    assert durable.advance("2h") == 0
    with after(timedelta(hours=2)):
        schedule_store.set_paused(schedule_store.in_code()[0], False)
        assert tick() == 0


def test_after_downtime_only_the_latest_starts_and_an_interval_keeps_its_beat(durable):
    schedule("c", "job", cron="@hourly"), schedule("e", "job", every="1h")
    with after(timedelta(hours=5, minutes=30)):
        assert (tick(), tick()) == (2, 0)
    assert started() == ["c@01T05:00:00Z", "e@01T05:10:00Z"]
    assert Schedule.objects.get(pk="e").next_at == BEGAN + timedelta(hours=6)


@pytest.mark.parametrize("where", ["schedule", "workflow", "create_workflow"])
@pytest.mark.parametrize(("overlap", "hours"), [("allow", [1, 2, 3, 4, 5]), ("skip", [1, 4])])
def test_skip_drops_occurrences_while_the_previous_run_has_not_ended(durable, where, overlap, hours):
    options = {"cron": "@hourly", "overlap": overlap}
    if where == "create_workflow":
        create_workflow("lengthy", **options).sleep("nap", "150m")
    else:
        slow = workflow(name="lengthy", **options if where == "workflow" else {})(lambda ctx: ctx.sleep("150m"))
    if where == "schedule":
        schedule("lengthy", slow, **options)
    durable.advance("5h")
    assert started() == [f"lengthy@01T0{hour}:00:00Z" for hour in hours]


def test_a_previous_run_that_was_cancelled_and_pruned_holds_nothing_back(durable):
    schedule("s", "naps", "1d", every="1h", overlap="skip")
    durable.advance("2h")
    cancel(Run.objects.get().pk), Run.objects.all().delete()
    durable.advance("1h")
    assert started() == ["s@01T03:10:00Z"]


def test_scheduled_runs_keep_to_their_workflows_limit(durable):
    limited = workflow(name="limited", limit=Limit("scheduled", concurrency=1))(lambda ctx: ctx.sleep("10m"))
    schedule("a", limited, every="1h"), schedule("b", limited, every="1h")
    durable.advance("90m")
    assert sorted(run.ended_at.minute for run in Run.objects.all()) == [20, 30]


def test_long_ids_and_short_intervals_still_give_each_occurrence_its_own_run(durable):
    for end in "ab":
        schedule("x" * 254 + end, "job", every="500ms")
    durable.advance("1s")
    assert len(started()) == 4 and max(len(run.id) for run in Run.objects.all()) <= bounds.NAME_LENGTH


def test_it_joins_the_callers_transaction_and_has_async_twins(durable):
    with transaction.atomic():
        schedule("s", "job", every="1h")
        transaction.set_rollback(True)
    assert not Schedule.objects.exists()
    assert async_to_sync(aschedule)("s", "job", every="1h").next_at == BEGAN + timedelta(hours=1)
    assert async_to_sync(aunschedule)("s") is True


def test_forgetting_a_subject_deletes_its_schedules_alone(durable, staff):
    ann, bob = staff("ann"), staff("bob")
    for id, subject in [("a1", ann), ("a2", ann), ("b", bob), ("c", None)]:
        schedule(id, "job", every="1h", subject=subject)
    assert schedule_store.forget(ann) == 2
    assert {each.id for each in Schedule.objects.all()} == {"b", "c"}


def test_a_bad_schedule_is_refused_and_leaves_the_old_one(durable):
    workflow(name="in_code", cron="@daily")(lambda ctx: None)
    schedule("s", "job", every="1h")
    before, hourly = list(Schedule.objects.values()), {"cron": "@hourly"}
    for options in [
        {},
        {**hourly, "every": "1h"},
        *({"cron": each} for each in ("", "daily", "61 * * * *", "0 0 30 2 *", 5, "* * * * *\0")),
        *({"every": each} for each in ("", "often", "0s", "-1h", "1ms", 60, "1 month", "200000 days")),
        *({**hourly, "timezone": each} for each in ("Mars/Base", "Europe", "", 2, [], timezone(timedelta(hours=1)))),
        {"every": "1h", "timezone": "UTC"},
        *({**hourly, "overlap": each} for each in ("queue", None, True, [])),
        *({**hourly, "id": each} for each in ("", 1, "x" * 256, "durable:x", "in_code")),
        {**hourly, "paused": "no"},
        {**hourly, "subject": 1},
        {**hourly, "workflow": "unknown"},
    ]:
        with pytest.raises(ConfigError):
            schedule(**{"id": "s", "workflow": "job", **options})
    for name, value in [("job", object()), ("job", "x" * bounds.SCHEDULE_INPUT_BYTES), ("in_code", 1)]:
        with pytest.raises(PayloadError):
            schedule("s", name, value, **hourly)

    @workflow
    def syncs(ctx, account_id: int): ...

    with pytest.raises(PayloadError, match='"syncs" needs an input, and the schedule gives none'):
        schedule("s", syncs, **hourly)
    assert list(Schedule.objects.values()) == before


@pytest.mark.parametrize("options", [{"overlap": "skip"}, {"cron": "@daily", "overlap": "never"}])
def test_a_bad_overlap_is_refused_at_definition(options):
    with pytest.raises(ConfigError, match="overlap"):
        workflow(name="other", **options)(lambda ctx: None)


def test_one_bad_schedule_harms_no_other_and_says_why_once(durable, monkeypatch, caplog):
    for id in ("good", "taken", "unstartable", "zone"):
        schedule(id, "job", id, cron="@hourly")
    Schedule.objects.filter(pk="zone").update(timezone="Mars/Base")
    start("job", run_id="taken@2030-01-01T01:00:00Z")
    create = run_store.create

    def refusing(workflow, new, **options):
        return 1 / 0 if any("unstartable" in each.input for each in new) else create(workflow, new, **options)

    monkeypatch.setattr(run_store, "create", refusing)
    durable.advance("55m")
    errors = dict(Schedule.objects.values_list("id", "error"))
    assert (errors["good"], started()) == ("", ["taken@01T01:00:00Z", "good@01T01:00:00Z"])
    assert "Another run" in errors["taken"] and "zero" in errors["unstartable"] and "Mars" in errors["zone"]
    assert sum(record.levelname == "ERROR" for record in caplog.records) == 3
    Schedule.objects.filter(pk="zone").update(timezone="")
    durable.advance("1m")
    assert (started()[-1], Schedule.objects.get(pk="zone").error) == ("zone@01T01:00:00Z", "")


def test_a_fault_of_the_database_loses_no_occurrence(durable, monkeypatch):
    overdue(1)
    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(run_store, "create", Mock(side_effect=OperationalError))
        tick()
    assert tick() == 1


def test_input_that_no_longer_fits_is_kept_in_a_run_that_says_so(durable, job, redeploy):
    schedule("s", job, "text", every="1h")
    redeploy(job)

    @workflow(name="job")
    def changed(ctx, key: int): ...

    durable.advance("1h")
    run = Run.objects.get()
    assert (run.status, run.input) == ("blocked", "text") and "input" in run.error


def test_a_backlog_is_fired_in_batches_and_delays_no_other_workflow(durable):
    overdue(2 * bounds.SCHEDULE_BATCH), overdue(1, "quick", "other")
    assert 1 < firing.fire_batch(db.now()) <= bounds.SCHEDULE_BATCH
    assert Run.objects.filter(workflow="quick").count() == 1
    firing.fire(db.now())
    assert Run.objects.count() == 2 * bounds.SCHEDULE_BATCH + 1


def poll_and_fire(job, now=None):
    """What a worker does for schedules at each poll. Returns when it would poll again."""
    poll = claims.poll(0, jobs=[job])
    index = [type(each) for each in hooks.of(PeriodicJob)].index(ScheduleJob)
    return job.run_in_worker(now or poll.now, poll.job_times[index], WorkerState(threading.Lock(), True, True))


def test_an_idle_look_is_one_statement_which_reads_no_schedules_that_it_cannot_fire(durable):
    def cost():
        """SQLite's instructions, or PostgreSQL's pages."""
        with statements() as seen:
            assert poll_and_fire(job) == instants.from_datetime(first.next_at)
        ((sql, parameters),) = seen
        with connection.cursor() as cursor:
            if connection.vendor == "postgresql":
                cursor.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {sql}", parameters)
                return cursor.fetchone()[0][0]["Plan"]["Shared Hit Blocks"]
            counted = []
            connection.connection.set_progress_handler(lambda: counted.append(1), 10)
            cursor.execute(sql, parameters)
            connection.connection.set_progress_handler(None, 0)
            return len(counted)

    first, job = schedule("first", "job", every="1h"), ScheduleJob()
    poll_and_fire(job)
    few = cost()
    overdue(2000, "unknown")
    with after(timedelta(days=1)):
        overdue(2000, prefix="later")
    assert cost() < few + 25


def test_three_pollers_start_each_occurrence_once(transactional_db):
    overdue(60)
    now, together, day = db.now(), threading.Barrier(3), 86_400 * instants.SECOND

    def poll():
        count = 0
        for days in range(3):
            together.wait()
            while fired := firing.fire_batch(now + days * day):
                count += fired
        return count

    assert sum(each.result() for each in [in_thread(poll) for _ in range(3)]) == Run.objects.count() == 180


def test_start_up_scripts_may_race(transactional_db):
    together = threading.Barrier(3)
    made = [in_thread(lambda: (together.wait(), schedule("s", "job", every="1h"))[1]) for _ in range(3)]
    assert {each.result().next_at for each in made} == {Schedule.objects.get().next_at}


def test_a_held_schedule_holds_up_no_other_and_makes_no_worker_spin(postgres_only, transactional_db):
    def look(now):
        return poll_and_fire(job, now)

    workflow(name="hourly", cron="@hourly")(lambda ctx: None)
    overdue(2)
    now, job = db.now(), ScheduleJob()
    firing.fire_in_code(now - 3600 * instants.SECOND)
    with open_transaction(lambda: list(Schedule.objects.exclude(pk="s1").select_for_update())):
        assert [look(now) > now for _ in range(3)] == [False, False, True]
        assert [run.id[:3] for run in Run.objects.all()] == ["s1@"]
        again = look(now)
    look(again), look(again)
    assert sorted(run.id.split("@")[0] for run in Run.objects.all()) == ["hourly", "s0", "s1"]


def test_an_idle_worker_hears_of_a_new_schedule_and_of_a_change(worker):
    schedule("changed", "quick", "changed", every="1d")
    overdue(1, "unknown")
    worker("--poll-interval", "1h")
    for id in ("new", "changed"):
        schedule(id, "quick", id, every="300ms")
        eventually(lambda id=id: Run.objects.filter(pk__startswith=id, status="completed").count() >= 2)
        unschedule(id)
    assert not Run.objects.filter(workflow="unknown").exists()
