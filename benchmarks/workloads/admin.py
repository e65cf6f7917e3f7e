"""Whether the admin's lists open as fast with a great many runs as with a few."""

import statistics
import time

from django.apps import apps
from django.contrib.auth import get_user_model
from django.db import connection
from django.test import Client

from benchmarks.checks import expect
from benchmarks.copies import Original
from benchmarks.results import Figures
from benchmarks.systems.durable import Durable

FEW, MANY = 200, 200_000
PAGE = 50
REQUESTS = 21
# Who opens what, and how many rows it must show.
PAGES = {
    "runs_ms": ("operator", "run/", PAGE),
    "attention_ms": ("operator", "run/?attention=needed", 0),
    "inbox_ms": ("manager", "approval/", PAGE),
    "empty_inbox_ms": ("newcomer", "approval/", 0),
}


def fill(system: Durable, count: int) -> None:
    """Half the runs have ended. Each of the others has an open approval, for one of two groups."""
    system.empty()
    parked, ended = system.start("listen", 0), system.start("three_steps", 0)
    with system.worker("latency") as worker:
        system.wait_parked(worker, [parked])
        system.expect_results(worker, {ended: 3})
    for original in [Original(parked), Original(ended)]:
        original.copy(count // 2 - 1)
    approval, approver = (apps.get_model("django_durable", name) for name in ("Approval", "Approver"))
    waiting = enumerate(system.runs(status="suspended").values_list("pk", flat=True))
    opened = [approval(run_id=run_id, title="A claim", created_at=index) for index, run_id in waiting]
    approval.objects.bulk_create(opened, 5000)
    addressed = [approver(approval=each, kind="group", name=f"team-{index % 2}") for index, each in enumerate(opened)]
    approver.objects.bulk_create(addressed, 5000)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")
    expect(system.runs().count(), count, "runs")


def open_pages(system: Durable, count: int) -> Figures:
    fill(system, count)
    users = {
        name: get_user_model().objects.create(username=name, is_staff=True, is_superuser=name == "operator")
        for name in ("operator", "manager", "newcomer")
    }
    users["manager"].groups.create(name="team-0")
    figures = {}
    for figure, (name, path, rows) in PAGES.items():
        client, seconds = Client(), []
        client.force_login(users[name])
        for _ in range(REQUESTS):
            began = time.perf_counter()
            response = client.get(f"/admin/django_durable/{path}")
            seconds.append(time.perf_counter() - began)
            expect((response.status_code, response.text.count('<th class="field-')), (200, rows), f"the page {path}")
        figures[figure] = 1000 * statistics.median(seconds)
    return figures


def admin(system: Durable) -> Figures:
    few = open_pages(system, FEW)
    return {**open_pages(system, system.sized(MANY, least=FEW)), **{f"small_{name}": few[name] for name in few}}
