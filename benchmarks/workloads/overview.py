"""Whether the Overview and `stats()` are as quick with a million runs as with a few, whatever state they are in."""

import statistics
import time
from collections.abc import Callable
from datetime import timedelta

from django.contrib.auth import get_user_model
from django.db import connection
from django.test import Client
from django.utils import timezone

import django_durable
from benchmarks.checks import expect
from benchmarks.copies import Original
from benchmarks.results import Figures
from benchmarks.systems.durable import Durable

FEW, MANY = 200, 1_000_000
REQUESTS = 21
STATES = ("ended", "sleeping", "due", "failed")


def fill(system: Durable, state: str, count: int) -> None:
    """No worker has seen them, so none has tallied their endings."""
    from django_durable.runs.failure_causes import cause_of

    system.empty()
    run_id, now = system.start("three_steps", 0), timezone.now()
    # Each copy has its own id in place of this one, so no two errors are the same.
    error = f'StepError: Step "charge" failed with OSError: Order {run_id} timed out after 30 s.\n\n{"trace " * 50}'
    failure = {"error": error, "failure_cause": cause_of(error).digest, "failed_position": 1}
    changes = {
        "ended": {"status": "completed", "due_at": None, "ended_at": now},
        "sleeping": {"status": "suspended", "due_at": now + timedelta(days=30)},
        "due": {"status": "pending"},
        "failed": {"status": "failed", "due_at": None, "ended_at": now, **failure},
    }[state]
    system.runs(pk=run_id).update(**changes)
    Original(run_id).copy(count - 1)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")
    counted = django_durable.stats()["runs"][changes["status"]]
    expect(abs(counted - count) <= count / 10, True, f"{counted} as the figure for {count} runs")


def milliseconds(call: Callable[[], object]) -> float:
    seconds = []
    for _ in range(REQUESTS):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return 1000 * statistics.median(seconds)


def measure(system: Durable, state: str, count: int) -> Figures:
    fill(system, state, count)
    client = Client()
    client.force_login(get_user_model().objects.create(username="operator", is_staff=True, is_superuser=True))

    def open_page() -> None:
        expect(client.get("/admin/django_durable/overview/").status_code, 200, "the Overview's status")

    return {f"{state}_page_ms": milliseconds(open_page), f"{state}_stats_ms": milliseconds(django_durable.stats)}


def overview(system: Durable) -> Figures:
    figures = {}
    for state in STATES:
        figures |= {f"small_{name}": value for name, value in measure(system, state, FEW).items()}
        figures |= measure(system, state, system.sized(MANY, least=FEW))
    return figures
