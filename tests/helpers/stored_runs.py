"""Finishing the runs that an earlier version stored."""

import time_machine
from django.core.management import call_command

from django_durable import decide, get_run, retry, signal, update
from django_durable.models import Approval, Run, Webhook
from django_durable.names import digest
from django_durable.testing import Harness
from tests.app.models import Mark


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
        by_position = f"{backing_off.run.generation}-{backing_off.position}"
        by_name = digest(backing_off.run.generation, "step", "second_time_lucky", "1")
        assert key == (by_position if backing_off.run.format == 1 else by_name)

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
