"""Fixtures that run the released code, which git takes from the history."""

import os
import shutil
import subprocess
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder

from tests.helpers.processes import ROOT

RELEASE = "3d8e54a"
# Users' code, which is the same on both sides of the upgrade.
CARRIED_BACK = ["tests/stored/make.py", "tests/app/flows/upgraded.py"]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with the released code."""
    archive = shutil.which("git") and subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if not archive or archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs git, and a clone with the commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    for name in CARRIED_BACK:
        shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.fixture
def released(release, spawn, request):
    """Have the released code make the tables. Returns a function that runs lines of Python in it."""
    if connection.vendor == "postgresql":
        request.getfixturevalue("psycopg3_only")

    def run(*lines):
        # The installed package is the new code, and would pass every test here.
        guard = f"import django_durable as durable; assert durable.__file__.startswith({str(release)!r})"
        assert spawn("shell", "--no-imports", "-c", "\n".join([guard, *lines]), cwd=release).wait() == 0

    drop_tables()
    request.addfinalizer(migrate)
    assert spawn("migrate", cwd=release).says("django_durable.0001_initial... OK").wait() == 0
    return run


def drop_tables():
    """Do what `migrate django_durable zero` does, in a hundredth of its time."""
    tables = [name for name in connection.introspection.table_names() if name.startswith("durable_")]
    with connection.schema_editor() as editor:
        for table in tables:
            editor.execute(editor.sql_delete_table % {"table": table})
    MigrationRecorder(connection).migration_qs.filter(app="django_durable").delete()


def migrate():
    call_command("migrate", verbosity=0)


def upgrade_rows():
    """Apply the data migration to the rows that a test has put into an earlier form."""
    import_module("django_durable.migrations.0015_earlier_rows").upgrade(apps, SimpleNamespace(connection=connection))
