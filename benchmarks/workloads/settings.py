"""What tenants and encryption cost."""

import os
import statistics
import time
from contextlib import ExitStack
from importlib import import_module
from unittest.mock import patch

from django.contrib.auth import get_user_model
from django.db import connection
from django.test import Client, override_settings

from benchmarks.checks import expect
from benchmarks.copies import Original
from benchmarks.results import Figures
from benchmarks.systems.durable import Durable
from benchmarks.workloads import admin, throughput

OTHERS_RUNS = 1_000_000


def _against_defaults(system: Durable, module: str, tenant: str | None = None) -> Figures:
    from benchmarks.project import tenancy

    def runs_per_second(is_on: bool) -> float:
        system.empty()
        with ExitStack() as stack:
            if is_on:
                stack.enter_context(patch.dict(os.environ, DJANGO_SETTINGS_MODULE=module))
                stack.enter_context(override_settings(DURABLE=import_module(module).DURABLE))
                stack.enter_context(tenancy.Accounts().activate(tenant))
            return throughput.long_drain(system)["runs_per_s"]

    # In this order, a machine that is getting faster or slower favours neither.
    first, second, third, fourth = map(runs_per_second, (False, True, True, False))
    return {"runs_per_s": (second + third) / 2, "plain_runs_per_s": (first + fourth) / 2}


def tenants(system: Durable) -> Figures:
    return _against_defaults(system, "benchmarks.project.tenancy_settings", "acme")


def encryption(system: Durable) -> Figures:
    return _against_defaults(system, "benchmarks.project.encryption_settings")


def tenant_list(system: Durable) -> Figures:
    """Open one tenant's list of runs, alone and then beside another tenant's newer runs, half of which are due."""
    from benchmarks.project import tenancy

    client = Client()
    client.force_login(get_user_model().objects.create(username="operator", is_staff=True, is_superuser=True))

    def add_runs(tenant: str, count: int) -> None:
        with tenancy.Accounts().activate(tenant):
            ended = system.start("three_steps", 0)
            system.runs(pk=ended).update(status="completed", due_at=None, ended_at=1)
            originals = [Original(ended), Original(system.start("three_steps", 0))]
        for each in originals:
            each.copy(count // 2 - 1)
        with connection.cursor() as cursor:
            cursor.execute("VACUUM ANALYZE")

    def milliseconds() -> float:
        seconds = []
        with tenancy.Accounts().activate("acme"):
            for _ in range(admin.REQUESTS):
                began = time.perf_counter()
                response = client.get("/admin/django_durable/run/")
                seconds.append(time.perf_counter() - began)
                expect((response.status_code, response.text.count('<th class="field-')), (200, admin.PAGE), "the list")
        return 1000 * statistics.median(seconds)

    with override_settings(DURABLE=tenancy.SETTING):
        add_runs("acme", admin.FEW)
        alone = milliseconds()
        add_runs("globex", system.sized(OTHERS_RUNS, least=admin.FEW))
        return {"list_ms": milliseconds(), "alone_list_ms": alone}
