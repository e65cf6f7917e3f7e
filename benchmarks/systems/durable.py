"""This project's client, on PostgreSQL or SQLite."""

import os
from collections.abc import Sequence
from typing import Any, get_args

import django
from django.apps import apps
from django.core.management import call_command
from django.db import connection
from django.db.models import QuerySet

import django_durable
from benchmarks.systems.base import Goal, Settings, System


class Durable(System):
    settings_module = "benchmarks.project.settings"
    tuning = {goal: {} for goal in get_args(Goal)}

    def install(self) -> None:
        self.connect()
        call_command("migrate", run_syncdb=True, verbosity=0)
        connection.close()

    def connect(self) -> None:
        os.environ.update(DJANGO_SETTINGS_MODULE=self.settings_module, DATABASE_URL=self.url)
        django.setup()

    def command(self, settings: Settings) -> list[str]:
        options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        return ["django", "durable_worker", *options]

    def start(self, workflow: str, argument: int) -> str:
        return django_durable.start(workflow, argument).id

    def signal(self, run_id: str, key: int, index: int, payload: int) -> None:
        django_durable.signal(f"listen:{run_id}", payload)

    def signal_branch(self, run_id: str, branch: int, payload: int) -> None:
        """Commit a signal for one branch of a `listen_in_branches` run."""
        django_durable.signal(f"listen:{run_id}:{branch}", payload)

    def runs(self, **filters: Any) -> QuerySet[Any]:
        return apps.get_model("django_durable", "Run").objects.filter(**filters).order_by()

    def stored(self, run_ids: Sequence[str]) -> int:
        return self.runs(pk__in=run_ids).count()

    def parked(self, run_ids: Sequence[str]) -> int:
        return len(self._with_status(run_ids, "suspended"))

    def checkpoints(self, run_ids: Sequence[str]) -> int:
        return self.runs(pk__in=run_ids, checkpoints__status="completed").count()

    def completed(self, run_ids: Sequence[str]) -> set[str]:
        return self._with_status(run_ids, "completed")

    def results(self, run_ids: Sequence[str]) -> dict[str, Any]:
        return {run.id: run.result for run in self.runs(pk__in=run_ids)}

    def empty(self) -> None:
        call_command("flush", interactive=False, inhibit_post_migrate=True, verbosity=0)

    def worker_connections(self) -> list[int]:
        """The ids of PostgreSQL's processes for this database's other clients."""
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT pid FROM pg_stat_activity WHERE datname = current_database() "
                "AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
            )
            return [pid for (pid,) in cursor.fetchall()]

    def _with_status(self, run_ids: Sequence[str], status: str) -> set[str]:
        # Filtered here, so that the planner cannot choose to walk an index on the status in a large table.
        rows = self.runs(pk__in=run_ids).values_list("pk", "status")
        return {run_id for run_id, found in rows if found == status}


class DurableTwice(Durable):
    tuning = {**Durable.tuning, "throughput": {"processes": 2}}


class DurableWithoutLog(Durable):
    """For comparisons with itself, which the same cost of logging on both sides would flatter."""

    tuning = {**Durable.tuning, "throughput": {"verbosity": 0}}


class DurableOnOneQueue(Durable):
    tuning = {goal: {**settings, "queue": "default"} for goal, settings in Durable.tuning.items()}


class DurableWithAdmin(Durable):
    settings_module = "benchmarks.project.admin_settings"
