"""The Overview never says that all is well when it is not."""

from pathlib import Path

import pytest

from django_durable import bounds, db, decide, pause, schedule, signal, start, stats, workflow
from django_durable.contrib import prometheus
from django_durable.models import Approval, Run, Schedule
from django_durable.worker.models import Worker
from django_durable.worker.registration import Registration
from tests.features.monitoring.helpers import enlist, fail
from tests.helpers.admin import ADMIN, OVERVIEW, listed, page_of, text_of
from tests.helpers.markers import LARGE, NEW_KEY, OLD_KEY, configure, storages_in
from tests.helpers.processes import eventually


@pytest.fixture
def overview(admin_client):
    return lambda: text_of(admin_client.get(OVERVIEW))


def gauges():
    return {each.name: each.samples[0].value for each in prometheus._metrics(stats()) if each.samples}


def test_runs_whose_approvals_were_decided_are_due_everywhere(durable, admin_client, admin_user, overview):
    @workflow
    def asks(ctx):
        # A decision reaches a branch only through a worker.
        ctx.parallel([lambda: ctx.request_approval("Pay?", users=[admin_user.pk]).wait()])

    runs = {start(asks).id for _ in range(3)}
    durable.drain()
    for approval in Approval.objects.all():
        decide(approval.pk, user=admin_user, approved=True)
    assert not Run.objects.due(db.now()).exists()
    assert (stats()["due"], gauges()["durable_due_runs"], listed(admin_client, due="now")) == (3, 3, runs)
    assert [(each["workflow"], each["due"]) for each in stats()["unserved"]] == [("asks", 3)]
    assert "Due now 3" in overview() and "3 runs are due" in text_of(admin_client.get(f"{ADMIN}/run/"))
    assert text_of(admin_client.get(f"{ADMIN}/run/")).count("Has been answered, and waits for a worker") == 3
    pause(asks)
    assert (stats()["due"], stats()["pauses"][0]["due"], listed(admin_client, due="now")) == (0, 3, set())


def test_a_run_with_two_signals_is_due_once(durable, admin_client):
    run = start(workflow(name="both")(lambda ctx: ctx.parallel([lambda t=t: ctx.wait_for_signal(t) for t in "ab"])))
    durable.drain()
    signal("a"), signal("b")
    assert (stats()["due"], listed(admin_client, due="now")) == (1, {run.id})


def test_a_worker_that_has_died_shows_within_ten_seconds(durable, admin_client, overview):
    enlist()
    durable.advance("7s")
    assert "All is well" in overview()
    durable.advance("2s")
    assert "No worker is answering. The last was heard 9s ago." in overview()
    assert "take over" not in overview() and admin_client.get(OVERVIEW).context["tone"] == "bad"
    assert "No worker is up" in admin_client.get(f"{ADMIN}/run/").text
    assert (gauges()["durable_workers"], gauges()["durable_silent_workers"]) == (0, 1)


def test_an_idle_worker_is_never_late_and_a_pass_that_awaits_uses_no_slot(transactional_db, worker, gate):
    process = worker("--concurrency", "2", durable={"LEASE": "30s"})
    beats = set()
    eventually(lambda: beats.add(Worker.objects.get().beat_at) or len(beats) == 3)
    assert max(beats) - sorted(beats)[1] < Worker.objects.get().late_at - Worker.objects.get().beat_at
    start("gated", gate.path)
    start("awaits_for_long"), start("awaits_for_long")
    eventually(lambda: [(each["passes"], each["busy"]) for each in stats()["workers"]] == [(3, 1)])
    process.kill()


def test_passes_that_a_worker_does_not_list_are_counted(durable, overview):
    running = [{"id": str(number), "workflow": "quick", "steps": []} for number in range(bounds.LISTED_PASSES + 50)]
    Registration([], 8).beat(running, stopping=False, slots_in_use=2)
    assert "150 runs, 2 of 8 slots in use" in overview() and "and 50 more" in overview()


def test_a_schedule_whose_workflow_was_renamed_is_a_finding_and_is_marked(durable, admin_client, overview):
    for name in ("renamed", "sound", "failing"):
        schedule(name, "quick", every="1h")
    enlist()
    assert "All is well" in overview()
    Schedule.objects.filter(pk="renamed").update(workflow="gone")
    assert "1 schedule cannot start its runs" in overview()
    Schedule.objects.filter(pk="failing").update(error="Another run has the id.")
    page = admin_client.get(f"{ADMIN}/schedule/?attention=needed")
    assert [each.pk for each in page.context["cl"].result_list] == ["failing", "renamed"]
    assert all(each in text_of(page) for each in ("Cannot start", "Its workflow is not in the code", "Failing"))
    Schedule.objects.exclude(pk="sound").update(paused=True, next_at=None)
    assert "All is well" in overview()
    schedule("new", workflow(name="new")(lambda ctx: None), every="1h")
    assert stats()["broken_schedules"] == 1
    assert "No worker has the code" in text_of(admin_client.get(f"{ADMIN}/schedule/"))


def test_a_schedule_is_judged_by_the_code_of_live_workers_if_there_are_any(durable, redeploy):
    elsewhere = workflow(name="elsewhere")(lambda ctx: None)
    schedule("s", elsewhere, every="1h")
    enlist()
    redeploy(elsewhere)
    assert stats()["broken_schedules"] == 0
    Worker.objects.all().delete()
    assert stats()["broken_schedules"] == 1


def test_the_page_is_not_green_during_a_pause(durable, admin_client):
    enlist()
    pause("quick")
    assert admin_client.get(OVERVIEW).context["tone"] == "warning"


def test_a_run_that_nothing_has_stopped_at_its_deadline_is_a_finding(durable, admin_client, overview):
    run = start("awaits", "t", deadline="1h")
    durable.drain()
    enlist()
    Run.objects.update(deadline_at=db.now() - 120 * 10**6)
    assert "1 run is past its deadline" in overview() and listed(admin_client, attention="needed") == {run.id}
    durable.drain()
    assert "past its deadline" not in overview() and "DeadlineError" in overview()
    assert Run.objects.get().failure_cause


@pytest.mark.parametrize("status", ["suspended", "failed"])
def test_a_missing_key_is_a_finding(durable, settings, overview, status):
    configure(settings, ENCRYPTION_KEYS=[OLD_KEY])
    start("awaits", "t") if status == "suspended" else fail("Down")
    pause(queue="other", reason="It is encrypted too.")
    durable.drain()
    assert "key is missing" not in overview()
    configure(settings, ENCRYPTION_KEYS=[NEW_KEY])
    assert "An encryption key is missing" in overview()


def test_a_storage_that_is_down_is_a_finding(durable, settings, tmp_path, overview):
    settings.STORAGES = storages_in(tmp_path)
    configure(settings, STORAGE="values")
    start(workflow(name="large")(lambda ctx, text: None), LARGE)
    Path(tmp_path, "down").touch()
    durable.advance("10s")
    assert "The storage of large values is failing" in overview()
    Path(tmp_path, "down").unlink()
    durable.advance("1m")
    assert "storage" not in overview()


def test_the_forget_page_says_who_the_subject_is(durable, admin_client, django_user_model):
    user = django_user_model.objects.create(username="ann")
    url = page_of(start("quick", subject=user).id, "forget")
    key = user.pk
    assert "The subject is the user “ann”." in text_of(admin_client.get(url))
    user.delete()
    assert f"about user {key}." in text_of(admin_client.get(url))
