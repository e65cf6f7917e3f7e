"""The same `django.tasks` task on this project's backend and on django-tasks-db's.

Django 6 needs a newer Python than the other workloads do, so the client and the workers run in an environment of
their own, and the trial looks on through SQL.
"""

import os
import subprocess
import time
from typing import NamedTuple

from django.db import connection

from benchmarks.checks import TrialFailed, expect
from benchmarks.probe import Kind
from benchmarks.processes import ROOT, Process
from benchmarks.results import Figures
from benchmarks.systems.durable import Durable

TASKS = 1_000
PYTHON = ROOT / ".venv-bench-tasks/bin/python"


class Backend(NamedTuple):
    path: str
    worker: list[str]
    table: str
    # A query for the return values of the tasks that have succeeded.
    values: str


OURS = Backend(
    "django_durable.contrib.tasks.DurableBackend",
    ["durable_worker", "--verbosity=0"],
    "durable_runs",
    "SELECT result::int FROM durable_runs WHERE status = 'completed'",
)
PEER = Backend(
    "django_tasks_db.DatabaseBackend",
    ["db_worker", "--verbosity=0", "--no-startup-delay", "--no-reload"],
    "django_tasks_database_dbtaskresult",
    "SELECT return_value::int FROM django_tasks_database_dbtaskresult WHERE status = 'SUCCESSFUL'",
)


def manage(*arguments: str) -> None:
    done = subprocess.run([PYTHON, "-m", "django", *arguments], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise TrialFailed(f"{arguments[0]} failed:\n{done.stderr}")


def query(statement: str) -> list[int]:
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return [value for (value,) in cursor.fetchall()] if cursor.description else []


def tasks_per_second(backend: Backend, count: int) -> float:
    os.environ["BENCHMARK_TASKS"] = backend.path
    query(f"TRUNCATE {backend.table} CASCADE")
    manage(
        "shell", "-c", f"from benchmarks.project.tasks import one_task\nfor n in range({count}): one_task.enqueue(n)"
    )
    query(f"ANALYZE {backend.table}")
    with Process("django", *backend.worker, python=str(PYTHON)) as worker:
        began = worker.wait_for_marks(Kind.STEP, 1, every=0.002)[0].time
        worker.wait_for_marks(Kind.STEP, count)
        worker.wait_until(lambda: len(query(backend.values)) == count, "the tasks to finish", every=0.002)
        elapsed = time.time() - began
        expect(len(worker.probe.marks(Kind.STEP)), count, "tasks run")
    expect(sorted(query(backend.values)), list(range(1, count + 1)), "return values")
    return count / elapsed


def tasks(system: Durable) -> Figures:
    if not PYTHON.exists():
        raise TrialFailed("This workload needs Python 3.12 or later. Run `make bench TASKS_PYTHON=/path/to/python`.")
    os.environ.update(DJANGO_SETTINGS_MODULE="benchmarks.project.task_settings", BENCHMARK_TASKS=OURS.path)
    manage("migrate")
    # In this order, a machine that is getting faster or slower favours neither.
    first, second, third, fourth = (tasks_per_second(each, system.sized(TASKS)) for each in (PEER, OURS, OURS, PEER))
    return {"tasks_per_s": (second + third) / 2, "peer_tasks_per_s": (first + fourth) / 2}
