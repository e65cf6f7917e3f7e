"""`python -m tests.stored.make NAME` writes NAME.json: this version's rows, with a run in every kind of wait.

Run it with Django 6 and pydantic-ai installed, so that it can store a task and an agent.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.test import override_settings

import django_durable as durable

KINDS = "sleep signal delivered replaced cancelled bounded update webhook approval any backoff cluster child map undo"


def write_runs():
    """tests/project/test_upgrade.py calls this in the released code too, so it may use only what that has."""
    for kind in KINDS.split():
        durable.start("stored", kind, run_id=kind)
    durable.start("stored_chain", run_id="chain")
    durable.start("awaits", "replaced", run_id="replacement")
    durable.start("naps", "no duration", run_id="failed")
    durable.tick()
    durable.start("stored", "sleep", run_id="pending")
    durable.signal("delivered", "on its way", idempotency_key="once")
    durable.signal("buffered", "first"), durable.signal("buffered", "second")
    durable.update("bounded", "early", "kept")
    durable.cancel("cancelled", compensate=True)
    durable.mint_webhook("signal")


def main(name, folder):
    # A file, since a stream is written on a connection of its own.
    os.environ.update(DJANGO_SETTINGS_MODULE="tests.settings", DATABASE_URL=f"sqlite:///{folder}/db.sqlite3")
    django.setup()
    call_command("migrate", verbosity=0)
    # Its models and tasks can be imported only now.
    from tests.stored import format_2

    with override_settings(TASKS=format_2.TASKS, DURABLE={**settings.DURABLE, "WATCH": format_2.WATCH}):
        format_2.write_waiting_runs()
        write_runs()
        format_2.write_unclaimed_work()

    tables = {}
    with connection.cursor() as cursor:
        for table in sorted(each for each in connection.introspection.table_names() if each.startswith("durable_")):
            columns = [column[0] for column in cursor.execute(f"SELECT * FROM {table}").description]
            tables[table] = [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]
    ((_, migration),) = MigrationLoader(connection).graph.leaf_nodes("django_durable")
    with Path(__file__).with_name(f"{name}.json").open("x") as file:
        document = {"migration": migration, "now": time.time(), "tables": tables}
        # Tracebacks name files.
        print(json.dumps(document, separators=(",", ":")).replace(f"{settings.BASE_DIR}/", ""), file=file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], folder)
