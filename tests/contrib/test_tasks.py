"""The backend for django.tasks. On Django 5.2 that is the django-tasks package."""

import os
import re
import subprocess
import sys
from dataclasses import fields
from datetime import UTC, datetime, timedelta
from importlib import import_module
from unittest.mock import Mock

import django
import pytest
from asgiref.sync import async_to_sync
from django.core.checks import run_checks
from django.core.management import call_command
from django.db import OperationalError, connection, transaction
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from django.utils import timezone

from django_durable import (
    ConfigError,
    PayloadError,
    bounds,
    cancel,
    forget,
    get_run,
    retry,
    start,
    step,
    tick,
    workflow,
)
from django_durable.definition import registry
from django_durable.models import Run
from django_durable.runs import claims
from django_durable.runs.run_model import RunQuerySet
from tests.app.models import Mark
from tests.helpers import needs
from tests.helpers.markers import NEW_KEY, OLD_KEY, configure
from tests.helpers.processes import ROOT, eventually
from tests.helpers.shorthand import marks

PACKAGE = "django.tasks" if django.VERSION >= (6,) else "django_tasks"
needs.extra(PACKAGE)

from django_durable.contrib.tasks import DurableBackend  # noqa: E402
from django_durable.contrib.tasks.framework import InvalidTask, Task, TaskResultDoesNotExist  # noqa: E402

default_task_backend = import_module(PACKAGE).default_task_backend
signals = import_module(f"{PACKAGE}.signals")
TaskResultMismatch = import_module(f"{PACKAGE}.exceptions").TaskResultMismatch

BACKEND = "django_durable.contrib.tasks.DurableBackend"
TASKS = {
    "default": {"BACKEND": BACKEND, "QUEUES": ["default", "mail", "bulk"]},
    "patient": {"BACKEND": BACKEND, "OPTIONS": {"retries": 2, "backoff": "10s"}},
    "eager": {"BACKEND": BACKEND, "OPTIONS": {"retries": 2, "backoff": "0s"}},
}


@pytest.mark.skipif(django.VERSION >= (6,), reason="about Django 5.2")
@pytest.mark.parametrize(
    "module, name, value",
    [("django_tasks", "__version__", "0.9.0"), ("importlib.util", "find_spec", lambda name: None)],
)
def test_django_5_is_told_which_package_the_backend_needs(monkeypatch, module, name, value):
    monkeypatch.delitem(sys.modules, "django_durable.contrib.tasks.framework")
    monkeypatch.setattr(f"{module}.{name}", value)
    with pytest.raises(ImportError, match=r"needs django-tasks 0\.12 or later"):
        import_module("django_durable.contrib.tasks.framework")


@pytest.fixture
def jobs(settings, monkeypatch):
    settings.TASKS = TASKS
    monkeypatch.setattr(claims, "_missed", set())
    return import_module("tests.app.jobs")


@pytest.fixture
def heard(jobs):
    """Each signal's name, with the status and the attempts of its result."""
    heard, names = [], {getattr(signals, f"task_{name}"): name for name in ("enqueued", "started", "finished")}

    def hear(signal, task_result, **kwargs):
        heard.append((names[signal], task_result.status, task_result.attempts))

    for each in names:
        each.connect(hear, sender=DurableBackend)
    yield heard
    for each in names:
        each.disconnect(hear, sender=DurableBackend)


def fresh(result):
    result.refresh()
    return result


def forget_tasks():
    """As in a process that has enqueued nothing."""
    for key in [key for key in registry.workflows if key[0].startswith("tests.app.jobs.")]:
        del registry.workflows[key]


def test_a_task_is_a_run_under_its_own_name(jobs, durable, heard):
    now = timezone.now()
    result = jobs.echo.enqueue(1, ("é", b"b"), self_=None)
    assert result == jobs.echo.get_result(result.id)
    assert (result.status, result.attempts, result.errors, result.enqueued_at) == ("READY", 0, [], now)
    assert (result.started_at, result.last_attempted_at, result.finished_at) == (None, None, None)
    assert len(result.id) < 64 and get_run(result.id).workflow == "tests.app.jobs.echo"
    durable.drain()
    assert fresh(result).return_value == get_run(result.id).result == [[1, ["é", "b"]], {"self_": None}]
    assert result.worker_ids[0].endswith(f":{os.getpid()}") and result.errors == []
    assert now <= result.started_at == result.last_attempted_at <= result.finished_at
    assert heard == [("enqueued", "READY", 0), ("started", "RUNNING", 1), ("finished", "SUCCESSFUL", 1)]


def test_a_task_costs_the_queries_of_a_workflow_with_one_step(jobs, durable):
    @workflow
    def one_step(ctx):
        ctx.step(list)

    def queries(begin):
        with CaptureQueriesContext(connection) as made:
            begin(), durable.drain()
        return len(made)

    assert 0 < queries(jobs.echo.enqueue) <= queries(lambda: start(one_step))


def test_a_failure_has_its_class_and_traceback_and_is_logged_with_them(jobs, durable, heard, caplog):
    result = jobs.flaky.enqueue(1)
    durable.drain()
    [error] = fresh(result).errors
    assert (result.status, error.exception_class, result.attempts) == ("FAILED", ValueError, 1)
    assert "in flaky" in error.traceback and error.traceback.endswith("ValueError: attempt 1\n")
    assert result.finished_at and heard[-1] == ("finished", "FAILED", 1)
    assert [each.exc_info[0] for each in caplog.records if each.name == PACKAGE and each.exc_info] == [ValueError]


def test_retries_back_off_and_keep_every_error(jobs, durable, heard):
    began, result = timezone.now(), jobs.flaky.using(backend="patient", priority=7).enqueue(2)
    durable.advance("9s")
    assert (fresh(result).status, result.attempts, result.finished_at) == ("READY", 1, None)
    durable.advance("20s")
    assert fresh(result).attempts == 2
    durable.advance("9s")
    assert fresh(result).return_value == {"id": result.id, "status": "RUNNING", "errors": 2, "priority": 7}
    assert [each.traceback.split()[-1] for each in result.errors] == ["1", "2"]
    assert len(result.worker_ids) == 3 and len(set(result.worker_ids)) == 1
    assert result.started_at < began + timedelta(seconds=1) < began + timedelta(seconds=29) < result.last_attempted_at
    assert heard[1:] == [*(("started", "RUNNING", each) for each in (1, 2, 3)), ("finished", "SUCCESSFUL", 3)]


def test_the_log_counts_a_tasks_attempts(jobs, durable, caplog):
    caplog.set_level("INFO", "django_durable")
    jobs.flaky.using(backend="eager").enqueue(2)
    durable.drain()
    assert re.findall(r"attempt \d of \d", caplog.text) == ["attempt 2 of 3", "attempt 3 of 3"]
    assert caplog.text.count("step 'flaky' failed: ") == 2


def test_a_task_keeps_the_options_and_the_queue_that_it_was_enqueued_with(jobs, durable, settings):
    retried, mail = jobs.flaky.using(backend="patient").enqueue(9), jobs.echo.using(queue_name="mail").enqueue()
    durable.drain()
    settings.TASKS = {alias: {"BACKEND": BACKEND} for alias in TASKS}
    durable.advance("1h")
    assert (fresh(retried).status, retried.attempts, len(retried.errors)) == ("FAILED", 3, 3)
    assert jobs.echo.get_result(mail.id).task.queue_name == get_run(mail.id).queue == "mail"


@pytest.mark.parametrize(
    "errors, status, attempts, kept",
    [(["os"], "SUCCESSFUL", 2, ["attempt 2"]), (["os", "os"], "FAILED", 2, []), (["key"], "FAILED", 1, [])],
)
def test_a_step_under_the_task_gives_it_its_own_options(jobs, durable, heard, errors, status, attempts, kept):
    result = jobs.picky.using(backend="eager").enqueue(errors)
    durable.advance("59s")
    assert fresh(result).attempts == 1
    durable.advance("1h")
    assert (fresh(result).status, result.attempts, marks()) == (status, attempts, kept)
    assert [each for each in heard if each[0] == "finished"] == [("finished", status, attempts)]


def test_a_task_can_opt_out_of_the_backends_retries(jobs, durable):
    result = jobs.never_again.using(backend="eager").enqueue()
    durable.drain()
    assert (fresh(result).status, result.attempts) == ("FAILED", 1)


def test_a_task_in_its_backoff_outlives_a_change_of_its_options(jobs, durable, monkeypatch):
    result = jobs.picky.enqueue(["os"])
    durable.drain()
    monkeypatch.setattr(jobs.picky.func, "step_options", {"retries": 0, "retry_on": KeyError})
    forget_tasks()
    call_command("durable", "check")
    durable.advance("2m")
    assert (fresh(result).status, result.attempts) == ("SUCCESSFUL", 2)


def test_in_a_worker_a_timeout_uses_the_backends_retries_and_a_failure_ends_the_run(jobs, worker, gate):
    process = worker(settings={"TASKS": TASKS})
    failing = jobs.never_again.enqueue()
    awaited = jobs.stalls_once.using(backend="eager").enqueue()
    blocking = jobs.overruns_once.using(backend="eager").enqueue(gate.path)
    eventually(lambda: fresh(awaited).is_finished and fresh(blocking).is_finished)
    for result in (awaited, blocking):
        assert (result.return_value, [each.exception_class for each in result.errors]) == (2, [TimeoutError])
    # Before `task_finished`, the worker queries the attempts, in a thread that must not pass for workflow code.
    assert get_run(failing.id).wait("45s").status == "failed"
    process.says(f"{failing.id} path=tests.app.jobs.never_again state=FAILED")


def test_a_limits_key_gets_the_arguments_of_the_enqueue(jobs, durable):
    jobs.rationed.enqueue("a")
    durable.drain()
    waiting = jobs.rationed.enqueue(shop="a", note=" again")
    jobs.rationed.enqueue("b")
    durable.advance("59s")
    assert (marks(), fresh(waiting).status, waiting.attempts) == (["a", "b"], "READY", 0)
    durable.advance("2s")
    assert (marks()[2:], fresh(waiting).status, waiting.attempts) == (["a again"], "SUCCESSFUL", 1)


def test_a_task_that_is_put_off_has_not_finished(jobs, durable, heard):
    result = jobs.put_off.enqueue()
    durable.advance("2m")
    assert (fresh(result).status, result.errors, marks()) == ("SUCCESSFUL", [], ["asked", "asked"])
    assert [each for each in heard if each[0] == "finished"] == [("finished", "SUCCESSFUL", 1)]


def test_an_async_task_with_options_is_still_async_to_the_framework(jobs):
    assert jobs.stalls_once.call(Mock(attempt=2)) == 2


def test_a_step_in_the_wrong_place_or_with_a_cluster_is_refused(jobs, durable):
    with pytest.raises(ConfigError, match="Put it under @task"):
        step(retries=1)(jobs.echo)
    assert "my_task.func" in start(workflow(name="job")(lambda ctx: ctx.step(jobs.echo))).wait().error
    with pytest.raises(InvalidTask, match="queue_name"):
        import_module(PACKAGE).task(step(cluster="reports")(jobs.plain))


def test_retrying_the_run_repeats_the_last_attempt(jobs, durable, heard, monkeypatch):
    result = jobs.note.using(backend="eager").enqueue("again")
    with monkeypatch.context() as broken:
        broken.setattr(jobs, "mark", None)
        durable.drain()
    assert fresh(result).status == "FAILED" and retry(result.id)
    assert (fresh(result).status, result.finished_at) == ("READY", None)
    durable.drain()
    assert (fresh(result).status, result.attempts, marks()) == ("SUCCESSFUL", 3, ["again"])
    assert [each[1] for each in heard if each[0] == "finished"] == ["FAILED", "SUCCESSFUL"]


@pytest.mark.parametrize("kind, error", [("set", TypeError), ("nan", PayloadError)])
def test_a_task_whose_value_cannot_be_stored_is_not_run_again(jobs, durable, heard, kind, error):
    result = jobs.unstorable.using(backend="eager").enqueue(kind)
    durable.drain()
    assert ([each.exception_class for each in fresh(result).errors], marks()) == ([error], [kind])
    assert heard[-1] == ("finished", "FAILED", 1)


def test_a_task_that_exits_fails(jobs, durable):
    result = jobs.leaves.enqueue()
    durable.drain()
    assert fresh(result).errors[0].exception_class is SystemExit


def test_async_tasks_and_the_async_interface(jobs, durable):
    task = jobs.awaiting.using(backend="eager")
    result = async_to_sync(task.aenqueue)("key")
    durable.drain()
    async_to_sync(result.arefresh)()
    assert (result.return_value, result.errors[0].exception_class, marks()) == (2, KeyError, ["key", "key"])
    assert async_to_sync(task.aget_result)(result.id) == result and len(set(result.worker_ids)) == 1


def test_priority_and_run_after_decide_the_order(jobs, durable):
    later = jobs.note.using(priority=100, run_after=timezone.now() + timedelta(hours=1))
    result = later.enqueue("later")
    for priority in (-100, 0, 50.0):
        jobs.note.using(priority=priority).enqueue(str(priority))
    jobs.note.using(priority=-50, run_after=timezone.now() - timedelta(days=1)).enqueue("past")
    durable.advance("59m")
    assert marks() == ["50.0", "0", "past", "-100"] and fresh(result).status == "READY"
    durable.advance("1m")
    assert marks()[-1] == "later" and jobs.note.get_result(result.id).task == later


def test_times_are_naive_without_time_zones(jobs, durable, settings):
    settings.USE_TZ = False
    result = jobs.echo.using(run_after=datetime.now() + timedelta(hours=1)).enqueue()
    aware = jobs.echo.using(run_after=datetime.now(UTC)).enqueue()
    durable.advance("2h")
    assert fresh(aware).status == "SUCCESSFUL"
    assert timedelta(minutes=59) < fresh(result).finished_at - result.enqueued_at < timedelta(minutes=61)


def test_a_cancelled_task_has_failed(jobs, durable):
    result = jobs.note.enqueue("never")
    cancel(result.id), durable.drain()
    assert (fresh(result).status, result.attempts, marks()) == ("FAILED", 0, [])
    assert result.errors[0].exception_class.__name__ == "CancelledError" and result.finished_at


def test_a_task_that_keeps_killing_its_worker_has_failed(jobs, db):
    result = jobs.interrupted.enqueue()
    for _ in range(bounds.CRASHES):
        with pytest.raises(KeyboardInterrupt):
            tick()
    tick()
    assert (fresh(result).status, get_run(result.id).status) == ("FAILED", "blocked")
    assert "died 5 times" in result.errors[-1].traceback and result.finished_at


def test_a_receiver_reads_the_finished_result_and_cannot_fail_the_task(jobs, durable):
    read = []

    def receive(task_result, **kwargs):
        read.append(jobs.echo.get_result(task_result.id).status)
        raise RuntimeError

    signals.task_started.connect(receive), signals.task_finished.connect(receive)
    try:
        result = jobs.echo.enqueue()
        durable.drain()
    finally:
        signals.task_started.disconnect(receive), signals.task_finished.disconnect(receive)
    assert (read, fresh(result).status) == (["RUNNING", "SUCCESSFUL"], "SUCCESSFUL")


def test_only_a_task_of_this_backend_has_a_result(jobs, db):
    elsewhere = jobs.echo.using(backend="patient").enqueue()
    for result_id in ("nothing", "", "\0", "x" * 300, 7, None, start("quick").id, elsewhere.id):
        with pytest.raises(TaskResultDoesNotExist):
            default_task_backend.get_result(result_id)
    with pytest.raises(TaskResultMismatch):
        jobs.note.using(backend="patient").get_result(elsewhere.id)


def test_what_could_not_run_is_refused_at_the_enqueue(jobs, db, heard):
    with pytest.raises(InvalidTask, match="directly above its function"):
        jobs.renamed.enqueue()
    with pytest.raises(InvalidTask, match="Queue 'post'"):
        jobs.echo.using(queue_name="post").enqueue()
    with pytest.raises(TypeError, match="Unsupported type"):
        jobs.echo.enqueue(timezone.now())
    with pytest.raises(PayloadError, match="2 MiB"):
        jobs.echo.enqueue("x" * bounds.PAYLOAD_BYTES)
    assert (Run.objects.count(), heard) == (0, [])


@pytest.mark.parametrize(
    "params, words",
    [
        ({"OPTIONS": {"retries": "3"}}, "not a count"),
        ({"OPTIONS": {"retries": -1}}, "not a count"),
        ({"OPTIONS": {"backoff": "soon"}}, "soon"),
        ({"OPTIONS": {"backoff": 10}}, "10"),
        ({"OPTIONS": {"RETRIES": 1}}, "unknown key 'RETRIES'"),
        ({"OPTIONS": None}, "not a dict"),
        ({"QUEUES": "mail"}, "Write ['mail']"),
    ],
)
def test_bad_settings_fail_the_checks(jobs, db, settings, params, words):
    settings.TASKS = {**TASKS, "bad": {"BACKEND": BACKEND, **params}}
    # From Django 6.1, the checks of models query every database unless they are given a list.
    [problem] = [each for each in run_checks(databases=["default"]) if each.id == "django_durable.E020"]
    assert 'TASKS["bad"]' in problem.msg and words in problem.msg
    if "OPTIONS" in params:
        with pytest.raises(ConfigError, match="OPTIONS"):
            jobs.echo.using(backend="bad").enqueue()


def test_only_tasks_are_imported_and_run(jobs, durable, caplog):
    stray, gone = jobs.note.enqueue("stray"), jobs.note.enqueue("gone")
    for result, name in ((stray, "tests.app.jobs.plain"), (gone, "tests.app.jobs.gone")):
        Run.objects.filter(pk=result.id).update(workflow=name, input={**get_run(result.id).input, "task": name})
    # A workflow of another service, whose name happens to be a path.
    other = start("quick")
    Run.objects.filter(pk=other.id).update(workflow="this.s")
    jobs.note.enqueue("real"), forget_tasks(), durable.drain()
    assert marks() == ["real"] and Run.objects.filter(status="pending").count() == 3
    with pytest.raises(TaskResultDoesNotExist):
        default_task_backend.get_result(other.id)
    assert "this" not in sys.modules and caplog.text.count("cannot be imported, so its runs wait") == 2
    with pytest.raises(TaskResultDoesNotExist, match="cannot be imported"):
        gone.refresh()


def test_a_fault_of_the_database_does_not_hide_a_task_for_good(jobs, durable, monkeypatch):
    jobs.note.enqueue("found"), forget_tasks()
    with monkeypatch.context() as broken:
        broken.setattr(RunQuerySet, "first", Mock(side_effect=OperationalError))
        assert durable.drain() == 0
    durable.drain()
    assert marks() == ["found"]


def test_tasks_can_be_registered_while_a_worker_lists_its_workflows(jobs, db):
    for _ in registry.workflows:
        jobs.echo.enqueue()
    assert Run.objects.count() > 1


def test_check_finds_a_tasks_code_and_runs_nothing(jobs, durable, heard):
    jobs.flaky.using(backend="patient").enqueue(1), durable.drain()
    jobs.note.enqueue("unrun"), forget_tasks(), heard.clear()
    call_command("durable", "check")
    assert (marks(), heard) == ([], [])


def test_the_admin_shows_a_task_whose_module_it_has_not_imported(jobs, durable, admin_client):
    result = jobs.flaky.enqueue(1)
    durable.drain(), forget_tasks()
    page = admin_client.get(reverse("admin:django_durable_run_change", args=[result.id])).text
    assert "tests.app.jobs.flaky" in page and "attempt 1" in page


@pytest.mark.slow
def test_a_task_can_be_defined_before_the_apps_are_loaded(jobs, sqlite_only):
    source = f"from django.conf import settings; settings.configure(TASKS={TASKS})\nfrom {PACKAGE} import task\n"
    subprocess.run([sys.executable, "-c", f"{source}@task\ndef early(): pass"], cwd=ROOT, check=True)


def test_a_worker_runs_the_committed_tasks_of_its_queues(jobs, spawn):
    with transaction.atomic():
        lost = jobs.note.enqueue("rolled back")
        transaction.set_rollback(True)
    mail = jobs.note.using(queue_name="mail").enqueue("mail")
    awaited, chained = jobs.awaiting.using(backend="eager").enqueue("async"), jobs.chain.enqueue("chained")
    worker = spawn("durable_worker", "--skip-checks", "--queue", "default", "bulk", settings={"TASKS": TASKS})
    eventually(lambda: fresh(awaited).is_finished and fresh(chained).is_finished)
    eventually(lambda: jobs.note.get_result(chained.return_value).is_finished)
    assert (sorted(marks()), awaited.return_value, fresh(mail).status) == (["async", "async", "chained"], 2, "READY")
    assert [each.rpartition(":")[2] for each in awaited.worker_ids] == [str(worker.pid)] * 2
    assert "Check its spelling" not in worker.output
    with pytest.raises(TaskResultDoesNotExist):
        lost.refresh()


def test_a_task_survives_a_killed_worker(jobs, worker, gate):
    options = {"settings": {"TASKS": TASKS}, "durable": {"LEASE": "2s"}}
    first, result = worker(**options), jobs.gated.enqueue(gate.path)
    gate.reached()
    assert (fresh(result).status, result.attempts, result.finished_at) == ("RUNNING", 1, None)
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= timezone.now()
    first.kill(), gate.open()
    second = worker(**options)
    eventually(lambda: fresh(result).is_finished)
    assert (result.return_value, result.errors, gate.arrivals) == (second.pid, [], [first.pid, second.pid])


@pytest.mark.parametrize("name", ["echo", "awaiting"])
def test_a_task_class_with_its_own_call_is_not_bypassed(durable, jobs, monkeypatch, name):
    class Wrapping(Task):
        __slots__ = ()

        def call(self, *args, **kwargs):
            Task.call(self, *args, **kwargs)
            return "wrapped"

    plain = getattr(jobs, name)
    monkeypatch.setattr(jobs, name, Wrapping(**{each.name: getattr(plain, each.name) for each in fields(plain)}))
    # The async task fails its first attempt, so it needs a backend that retries.
    result = getattr(jobs, name).using(backend="eager").enqueue("key")
    durable.drain()
    result.refresh()
    assert result.return_value == "wrapped"


def test_a_task_whose_key_is_missing_holds_up_no_other_of_its_name(durable, settings, jobs):
    results = []
    for key in (OLD_KEY, NEW_KEY):
        configure(settings, ENCRYPTION_KEYS=[key])
        results.append(jobs.echo.enqueue(1, 2))
    configure(settings, ENCRYPTION_KEYS=[OLD_KEY])
    forget_tasks()
    Run.objects.filter(pk=results[0].id).update(created_at=1)
    durable.drain()
    assert list(Run.objects.order_by("created_at").values_list("status", flat=True)) == ["completed", "blocked"]


def test_a_tasks_run_in_an_export_is_checked_with_no_query(durable, jobs, tmp_path, run_it, django_assert_num_queries):
    jobs.echo.enqueue(1, 2)
    path = tmp_path / "runs.jsonl"
    path.write_text(run_it("export"))
    forget_tasks()
    with django_assert_num_queries(0):
        assert run_it(f"check --from {path} --json") == {"checked": 1, "blocked": []}


def test_forget_deletes_the_tasks_that_a_subjects_run_enqueued(durable, jobs):
    def enqueue():
        return jobs.echo.enqueue("a name").id

    @workflow
    def enqueues(ctx):
        return ctx.step(enqueue)

    ada, bob = Mark.objects.create(key="ada"), Mark.objects.create(key="bob")
    start(enqueues, subject=ada)
    other = start(enqueues, subject=bob).wait()
    durable.drain()
    assert forget(ada) == 2
    assert set(Run.objects.values_list("pk", flat=True)) == {other.id, other.result}
