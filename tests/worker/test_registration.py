"""How a worker shows that it is there, and `--reload`."""

import os
import signal
import time

import pytest
from django.core.management import CommandError, call_command
from django.db import connection, transaction

from django_durable import db, get_run, start, stats, workflow
from django_durable.features.monitoring.models import HourlyCount
from django_durable.models import Run
from django_durable.worker.models import Worker
from tests.helpers.processes import eventually

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_worker_is_listed_with_what_it_runs_until_it_exits(worker, gate):
    process = worker("--queue", "default", "--concurrency", "3")
    [listed] = stats()["workers"]
    assert (listed["pid"], listed["queues"], listed["concurrency"]) == (process.pid, ["default"], 3)
    run = start("gated", gate.path)
    running = [{"id": run.id, "workflow": "gated", "steps": ["pass_gate"]}]
    eventually(lambda: stats()["workers"][0]["running"] == running)
    process.send(signal.SIGTERM)
    eventually(lambda: stats()["workers"][0]["stopping"])
    gate.open()
    assert (process.wait(), Worker.objects.count()) == (0, 0)


def test_the_health_file_is_touched_only_while_the_worker_can_claim(worker, tmp_path):
    file = tmp_path / "alive"
    process = worker("--health-file", str(file), "--poll-interval", "50ms", durable={"LEASE": "1s"})
    eventually(file.exists)
    with transaction.atomic(), connection.cursor() as cursor:
        locks = {"postgresql": "LOCK durable_runs", "sqlite": "DELETE FROM durable_schedules"}
        cursor.execute(locks[connection.vendor])
        eventually(lambda: time.time() - file.stat().st_mtime > 1)
    file.unlink()
    eventually(file.exists)
    process.kill()
    eventually(lambda: stats()["workers"] == [])


def test_a_worker_tallies_endings_once_there_are_many(worker):

    ended = db.now() - 60 * 10**6
    Run.objects.bulk_create(
        Run(id=number, workflow="quick", status="completed", created_at=ended, ended_at=ended) for number in range(1100)
    )
    assert stats()["approximate"] == ["endings"]
    worker()
    eventually(HourlyCount.objects.exists)
    assert (sum(each["completed"] for each in stats()["endings"]), stats()["approximate"]) == (1100, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--health-file", "/no/such/directory/alive"], "cannot be written"),
        (["--health-file", ""], "is a directory"),
        (["--reload", "--once"], "one of them"),
        (["--reload"], "call_command"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises(CommandError, match=message):
        call_command("durable_worker", *arguments)


def test_reload_hands_runs_back_outlives_a_typo_and_takes_up_the_new_code(worker, settings, gate, tmp_path):
    (app := tmp_path / "edited").mkdir()
    (app / "__init__.py").touch()
    (code := app / "workflows.py").touch()
    process = worker(
        "--reload",
        settings={"INSTALLED_APPS": [*settings.INSTALLED_APPS, "edited"]},
        env={"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])},
    )
    run = start("gated", gate.path)
    gate.reached()
    code.write_text("def (")
    process.says("stopping")
    gate.open()
    process.says("cannot start with this code")
    assert (get_run(run.id).status, stats()["workers"]) == ("pending", [])

    code.write_text("from django_durable import workflow\nworkflow(name='new')(lambda ctx: 'edited')")
    new = start(workflow(name="new")(lambda ctx: None))
    assert (new.wait("45s").result, run.wait("45s").status, len(gate.arrivals)) == ("edited", "completed", 1)
    process.send(signal.SIGTERM)
    assert process.wait() == 0
