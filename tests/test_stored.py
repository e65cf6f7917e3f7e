"""What a released version stored opens whole and resumes in this one."""

import json
from pathlib import Path

import pytest
import time_machine
from django.apps import apps
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connection, transaction

from django_durable import decide, get_run, retry, signal, update
from django_durable.models import Approval, Run, Webhook
from django_durable.testing import Harness
from tests.app.models import Mark


def load(stored):
    """Put the rows into the tables as they were then, and migrate them."""
    call_command("migrate", "django_durable", stored["migration"], verbosity=0)
    with transaction.atomic(), connection.cursor() as cursor:
        for table, rows in stored["tables"].items():
            for row in rows:
                places = ", ".join(["%s"] * len(row))
                cursor.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({places})", list(row.values()))
    call_command("migrate", "django_durable", verbosity=0)
    for sql in connection.ops.sequence_reset_sql(no_style(), apps.get_app_config("django_durable").get_models()):
        connection.cursor().execute(sql)


@pytest.mark.parametrize("file", sorted(Path(__file__).with_name("stored").glob("*.json")), ids=lambda file: file.stem)
def test_a_stored_run_resumes_from_every_kind_of_wait(transactional_db, admin_client, staff, file):
    stored = json.loads(file.read_text())
    load(stored)
    check_that_stored_runs_resume(stored["now"], admin_client, staff)


def check_that_stored_runs_resume(now, admin_client, staff):
    """Finish the runs that `write_runs` in tests.stored.make left waiting, shortly before `now`."""
    approver = staff("approver")
    approver.groups.create(name="finance")
    with time_machine.travel(now, tick=False), Harness() as durable:
        call_command("durable", "check")
        for run in Run.objects.all():
            assert admin_client.get(f"/admin/django_durable/run/{run.id}/change/").status_code == 200
        backing_off = get_run("backoff").checkpoints.last()
        key = backing_off.error["message"]
        assert key == f"{backing_off.run.generation}-{backing_off.position}"

        assert signal("delivered", "again", idempotency_key="once").duplicate
        for token in ("chain", "replaced"):
            assert signal(token, token).delivered
        assert retry("replaced") and retry("failed") and update("update", "u", "updated").accepted
        signal("replaced", "second")
        for hook in Webhook.objects.all():
            assert admin_client.post(hook.url, '"called"', content_type="application/json").status_code == 202
        decide(Approval.objects.open_for(approver).get().pk, approver, approved=True, data={"note": "fine"})
        durable.advance("4h")

    runs = Run.objects.filter(parent=None)
    assert {run.id: run.result if run.status == "completed" else run.status for run in runs} == {
        "sleep": "first",
        "pending": "second",
        "signal": "called",
        "delivered": "on its way",
        "replacement": "replaced",
        "replaced": "second",
        "cancelled": "cancelled",
        "bounded": "kept",
        "update": "updated",
        "webhook": "called",
        "approval": {"note": "fine"},
        "any": ["hook", "called"],
        "backoff": key,
        "cluster": "elsewhere",
        "child": "1",
        "map": ["0", "1", "2"],
        "undo": "failed",
        "chain": "chain",
        "failed": "failed",
    }
    # Only the run that had not begun takes its first step.
    assert sorted(Mark.objects.values_list("key", flat=True)) == ["quoted", "undone cancelled", "undone undo"]
