"""For the `tasks` workload: the task backend that BENCHMARK_TASKS names."""

import os

from benchmarks.project.settings import *  # noqa: F403
from benchmarks.project.settings import DATABASES, INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "django_tasks_db"]
TASKS = {"default": {"BACKEND": os.environ["BENCHMARK_TASKS"]}}
# Django logs two lines for each task. `db_worker --verbosity=0` drops them, so they are dropped for both.
LOGGING = {"version": 1, "disable_existing_loggers": False, "loggers": {"django.tasks": {"level": "WARNING"}}}

if TASKS["default"]["BACKEND"].startswith("django_tasks_db"):
    # Its worker would otherwise connect again for every task.
    DATABASES["default"]["CONN_MAX_AGE"] = None
    DATABASES["default"]["OPTIONS"] = {"server_side_binding": True, "prepare_threshold": 0}
