import copy
import gc
import json
import os
import tempfile
from importlib.util import find_spec

import django

from testproject.settings import *  # noqa: F403
from testproject.settings import DATABASES, DURABLE, INSTALLED_APPS, MIDDLEWARE

# The threshold that a worker sets for itself. With Python 3.11's, a sixth of a process's start goes to the collector.
gc.set_threshold(20_000)

INSTALLED_APPS = [*INSTALLED_APPS, "tests.app"]
if django.VERSION < (6,) and find_spec("django_tasks"):
    INSTALLED_APPS.append("django_tasks")
MIDDLEWARE = [*MIDDLEWARE, "tests.helpers.content_security.strict"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]

if "sqlite" in DATABASES["default"]["ENGINE"]:
    # As on PostgreSQL, commits are not flushed. That loses nothing when a process is killed.
    DATABASES["default"]["OPTIONS"]["init_command"] += "; PRAGMA synchronous=OFF"
DATABASES["other"] = copy.deepcopy(DATABASES["default"])
for alias, database in DATABASES.items():
    # On SQLite a file, so that real processes can share it. The process id keeps concurrent suites apart.
    name = f"test_durable_{alias}_{os.getpid()}"
    database["TEST"] = {"NAME": f"{tempfile.gettempdir()}/{name}" if "sqlite" in database["ENGINE"] else name}

# How tests.helpers.processes points a child process at the test database, and changes its settings.
DURABLE = {**DURABLE, **json.loads(os.environ.get("TEST_DURABLE", "{}"))}
for alias, changes in json.loads(os.environ.get("TEST_DATABASES", "{}")).items():
    DATABASES[alias].update(changes)
globals().update(json.loads(os.environ.get("TEST_SETTINGS", "{}")))
