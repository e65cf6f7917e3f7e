"""Ordinary ways of hosting a site and its workers."""

import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import django
import psutil
import pytest

from django_durable import start
from django_durable.models import Approval
from tests.helpers.processes import eventually
from tests.helpers.shorthand import job
from tools.postgres import free_port


@pytest.mark.parametrize("base", ["https://shop.example", "https://shop.example/app"])
def test_a_workers_links_have_the_sites_prefix(worker, base):
    worker(settings={"FORCE_SCRIPT_NAME": "/app"}, durable={"BASE_URL": base})
    assert start("hands_out_a_hook").wait("45s").result.startswith("https://shop.example/app/durable/webhooks/")


def test_under_gevent_live_addresses_and_the_sites_own_pages_work_side_by_side(gunicorn):
    paths = [start("quick").live_url, "/"] * 40

    def status(path):
        with urlopen(gunicorn + path, timeout=45) as response:
            return response.status

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(status, paths)) == {200}


def test_a_worker_that_gevent_has_patched_refuses_to_start(spawn):
    process = spawn("durable_worker", program=["-m", "gevent.monkey", "manage.py"])
    assert process.wait() == 1 and "needs real threads" in process.output


def test_workers_behind_a_launcher_keep_running_and_stop_with_their_supervisor(spawn, tmp_path):
    launcher = tmp_path / "python"
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    through_launcher = (
        f"import runpy, sys; sys.executable = {str(launcher)!r}; sys.argv[0] = 'manage.py'; "
        "runpy.run_path('manage.py', run_name='__main__')"
    )
    process = spawn("durable_worker", "--processes", "2", program=["-c", through_launcher])
    eventually(lambda: len(re.findall(r"Worker \d+ started", process.output)) >= 2)
    # From Python 3.14, importing django-q2 also starts multiprocessing's resource tracker in each process.
    descendants = psutil.Process(process.pid).children(recursive=True)
    launchers_and_workers = [each for each in descendants if "resource_tracker" not in " ".join(each.cmdline())]
    assert len(launchers_and_workers) == 4
    assert start("quick").wait("45s").status == "completed"
    process.send(signal.SIGTERM)
    assert process.wait() == 0
    assert len(re.findall(r"Worker \d+ stopped", process.output)) == 2 and "lost its supervisor" not in process.output


@pytest.mark.skipif(django.VERSION < (6, 1), reason="the admin has nonces from Django 6.1")
def test_every_script_and_style_sheet_has_the_pages_nonce(durable, admin_client, settings):
    from django.utils.csp import CSP

    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.middleware.csp.ContentSecurityPolicyMiddleware"]
    settings.SECURE_CSP = {"default-src": [CSP.NONCE]}
    (engine,) = settings.TEMPLATES
    processors = [*engine["OPTIONS"]["context_processors"], "django.template.context_processors.csp"]
    settings.TEMPLATES = [{**engine, "OPTIONS": {"context_processors": processors}}]
    run = job(lambda ctx: ctx.request_approval("Go?").wait())
    durable.drain()
    approval = Approval.objects.get()
    pages = [
        "overview/",
        "run/",
        f"run/{run.pk}/change/",
        f"run/{run.pk}/do/cancel/",
        "approval/",
        "schedule/",
        "webhook/",
    ]
    for url in [*(f"/admin/django_durable/{each}" for each in pages), approval.url, approval.site_url]:
        tags = re.findall(r'<script[^>]*>|<link[^>]*"stylesheet"[^>]*>', admin_client.get(url).text)
        assert tags and [tag for tag in tags if " nonce=" not in tag] == [], url


def test_a_worker_that_serves_metrics_starts_again_on_a_reload(worker, settings, tmp_path):
    port = free_port()
    (tmp_path / "measured").mkdir()
    (tmp_path / "measured/__init__.py").touch()
    code = tmp_path / "measured/workflows.py"
    code.write_text(f"import prometheus_client\nprometheus_client.start_http_server({port}, '127.0.0.1')\n")
    process = worker(
        "--reload",
        settings={"INSTALLED_APPS": [*settings.INSTALLED_APPS, "measured"]},
        env={"PYTHONPATH": str(tmp_path)},
    )
    code.write_text(code.read_text() + "# Edited.\n")
    eventually(lambda: process.output.count(" started: ") > 1 or "cannot start" in process.output)
    with urlopen(f"http://127.0.0.1:{port}/", timeout=45) as response:
        assert (response.status, "cannot start" in process.output) == (200, False)
