"""Workflow code that queries, connects or starts a process is blocked before it does."""

import asyncio
import http.client
import logging
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from io import StringIO
from urllib.request import ProxyHandler, build_opener

import pytest
import sentry_sdk
from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.db import connection, connections, transaction
from django.utils import translation
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter

from django_durable import Limit, create_workflow, get_run, signal, start, step, tick, workflow
from django_durable.models import Run
from tests.app.flows.worker import mark
from tests.app.models import Mark
from tests.helpers import needs
from tests.helpers.shorthand import job, marks


@pytest.fixture
def server():
    """A local HTTP server that counts its requests."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            made.requests += 1
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_POST = do_GET

        def log_message(self, *args):
            pass

    made = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    made.requests = 0
    made.get = lambda: build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{made.server_port}/").close()
    threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
    yield made
    made.shutdown()
    made.server_close()


def line_of(fn, offset):
    return f"tests/engine/test_guard.py:{fn.__code__.co_firstlineno + offset}"


def bills_everyone(ctx):
    for each in Mark.objects.filter(key="new"):
        ctx.step(mark, f"billed {each.pk}")
        ctx.sleep("1s")


def test_a_loop_over_a_queryset_is_blocked_before_it_bills_anyone(durable, admin_client):
    mark("new"), mark("new")
    run = job(bills_everyone).wait()
    assert (run.status, marks(), run.checkpoints.count()) == ("blocked", ["new", "new"], 0)
    assert run.error.startswith(f"{line_of(bills_everyone, 1)} queries the database outside a step")
    page = admin_client.get(f"/admin/django_durable/run/{run.id}/change/").text
    assert line_of(bills_everyone, 1) in page and "call it with ctx.step()" in page


def in_atomic(ctx):
    with transaction.atomic():
        ctx.step(int)


def swallowing(ctx):
    with suppress(BaseException):
        mark("written")
    return ctx.step(mark, "went on")


def on_the_way_out(ctx):
    try:
        ctx.sleep("1d")
    finally:
        mark("written")


async def in_a_task(ctx):
    async def write():
        with suppress(Exception):
            mark("written")

    await asyncio.create_task(write())


async def with_the_async_orm(ctx):
    with suppress(Exception):
        await Mark.objects.acreate(key="written")


async def iterating(ctx):
    return list(Mark.objects.iterator())


QUERIES = {
    "write": lambda ctx: mark("written"),
    "delete": lambda ctx: Mark.objects.all().delete(),
    "bulk": lambda ctx: Mark.objects.bulk_create([Mark(key="written")]),
    "iterator": lambda ctx: list(Mark.objects.iterator()),
    "cursor": lambda ctx: connection.cursor().execute("SELECT 1"),
    "other database": lambda ctx: connections["other"].cursor(),
    "signal": lambda ctx: signal("t"),
    "start": lambda ctx: start("quick"),
    "map": lambda ctx: ctx.map("quick", Mark.objects.values_list("key", flat=True)),
    "approvers": lambda ctx: ctx.request_approval("Go?", users=User.objects.all()),
    "branch": lambda ctx: ctx.parallel([lambda: mark("written")]),
    "after a step": lambda ctx: [ctx.step(int), mark("written")],
    "atomic": in_atomic,
    "swallowed": swallowing,
    "finally": on_the_way_out,
    "task": in_a_task,
    "async orm": with_the_async_orm,
    "async iterator": iterating,
}


@pytest.mark.django_db(databases=["default", "other"])
@pytest.mark.parametrize("case", QUERIES)
def test_any_query_is_stopped(durable, case):
    mark("kept")
    run = job(QUERIES[case]).wait()
    assert (run.status, marks(), Run.objects.count()) == ("blocked", ["kept"], 1)
    assert run.error.startswith("tests/") and "ctx.step()" in run.error and "tests/engine/test_guard.py:" in run.error


def test_a_builders_function_for_a_duration_is_workflow_code(durable):
    run = start(create_workflow("chain").sleep("nap", lambda state: f"{Mark.objects.count()}s")).wait()
    assert run.status == "blocked" and "queries the database" in run.error


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("run_all", [tick, lambda: call_command("durable_worker", "--once", verbosity=0)])
def test_a_worker_and_tick_stop_it_too_and_go_on_with_other_runs(run_all):
    runs = [start(workflow(name=case)(QUERIES[case])) for case in ("write", "atomic", "branch", "task")]
    other = start("quick")
    run_all()
    assert [get_run(run.id).status for run in (*runs, other)] == ["blocked"] * 4 + ["completed"]
    assert marks() == ["quick"]


def test_a_request_is_stopped_before_it_is_sent(durable, server):
    kept_alive = http.client.HTTPConnection("127.0.0.1", server.server_port)
    kept_alive.connect()

    async def connect():
        socket.create_connection(server.server_address).close()

    bodies = {
        "new": lambda ctx: server.get(),
        "kept alive": lambda ctx: kept_alive.request("GET", "/"),
        "in another thread": lambda ctx: async_to_sync(connect)(),
    }
    runs = [start(workflow(name=name)(body)).wait() for name, body in bodies.items()]
    kept_alive.close()
    assert [run.status for run in runs] == ["blocked"] * 3 and server.requests == 0
    assert all("uses the network outside a step" in run.error for run in runs)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python 3.11 has no audit event for a new thread")
def test_so_is_one_in_a_thread_pool(durable, server):
    run = job(lambda ctx: ThreadPoolExecutor().submit(server.get).result()).wait()
    assert "hands work to a thread pool" in run.error and server.requests == 0


def test_so_is_one_on_a_connection_that_httpx_keeps_open(durable, server):
    needs.extra("httpx")
    with import_module("httpx").Client(base_url=f"http://127.0.0.1:{server.server_port}", trust_env=False) as client:
        run = job(lambda ctx: [ctx.step(lambda: client.get("/").status_code), client.get("/")]).wait()
    assert (run.status, server.requests) == ("blocked", 1)


def test_so_is_a_command_on_a_connection_that_redis_keeps_open(durable):
    needs.extra("redis")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = {"port": listener.getsockname()[1], "protocol": 2, "lib_name": None, "lib_version": None}
        redis = import_module("redis").Connection(host="127.0.0.1", **options)
        redis.connect()
        run = job(lambda ctx: redis.send_command("INCR", "visits")).wait()
        redis.disconnect()
        with listener.accept()[0] as peer:
            assert (run.status, peer.recv(100)) == ("blocked", b"")


@pytest.mark.parametrize(
    "launch", [lambda file: subprocess.run(["touch", file]), lambda file: os.system(f"touch {file}")]
)
def test_a_subprocess_is_stopped_before_it_starts(durable, tmp_path, launch):
    run = job(lambda ctx: launch(tmp_path / "made")).wait()
    assert "starts a subprocess outside a step" in run.error and not (tmp_path / "made").exists()


def test_steps_and_unguarded_blocks_may_do_all_of_it(durable, server):
    def everything():
        mark("written")
        server.get()
        subprocess.run(["true"], check=True)

    async def awaiting():
        await asyncio.to_thread(server.get)

    def body(ctx):
        ctx.step(everything)
        ctx.step(awaiting)
        ctx.parallel([lambda: ctx.step(lambda: everything())])
        with ctx.unguarded():
            everything()
        ctx.sleep("1d")

    run = job(body)
    durable.drain()
    assert (get_run(run.id).status, len(marks()), server.requests) == ("suspended", 3, 4)


def test_the_guard_is_back_after_an_unguarded_block(durable):
    def body(ctx):
        with ctx.unguarded():
            mark("allowed")
        mark("stopped")

    assert (job(body).wait().status, marks()) == ("blocked", ["allowed"])


def test_an_import_a_translation_and_a_limits_key_are_exempt(durable, tmp_path, monkeypatch):
    (tmp_path / "queries_on_import.py").write_text("from tests.app.models import Mark\nCOUNT = Mark.objects.count()")
    monkeypatch.syspath_prepend(tmp_path)
    by_count = Limit("counted", concurrency=1, key=lambda *args: Mark.objects.count())

    @workflow(limit=Limit("runs", concurrency=1, key=lambda: Mark.objects.count()))
    def lazy(ctx):
        import queries_on_import

        with translation.override("fi"):
            return [queries_on_import.COUNT, translation.gettext("Yes"), ctx.step(step(limit=by_count)(int))]

    assert start(lazy).wait().result == [0, "Kyllä", 0]
    del sys.modules["queries_on_import"]


class ToTheDatabase(logging.Handler):
    def emit(self, record):
        mark(f"{record.getMessage()} in {record.funcName}")


def logs(ctx):
    ctx.logger.warning("Once")


async def logs_async(ctx):
    ctx.logger.warning("Once")


@pytest.mark.parametrize("body", [logs, logs_async])
def test_a_log_handler_may_write_to_the_database(durable, monkeypatch, body):
    monkeypatch.setattr(logging.getLogger("django_durable.workflow"), "handlers", [ToTheDatabase()])
    assert (job(body).wait().status, marks()) == ("completed", [f"Once in {body.__name__}"])


def test_opentelemetry_may_export_a_span_but_hides_no_query_within_one(durable, server):
    class Exporter(SpanExporter):
        def export(self, spans):
            server.get()

    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(Exporter()))
    traced = provider.get_tracer("shop").start_as_current_span

    assert start(workflow(name="right")(traced("right")(lambda ctx: 1))).wait().status == "completed"
    assert server.requests > 0
    assert start(workflow(name="wrong")(traced("wrong")(lambda ctx: mark("written")))).wait().status == "blocked"


def test_sentry_may_send_an_event_but_its_instrumentation_hides_no_request(durable, server):
    def reports(ctx):
        sentry_sdk.capture_message("Noted")
        sentry_sdk.flush()

    options = {"auto_enabling_integrations": False, "http_proxy": "", "auto_session_tracking": False}
    sentry_sdk.init(dsn=f"http://key@127.0.0.1:{server.server_port}/1", **options)
    try:
        assert (start(workflow(reports)).wait().status, server.requests > 0) == ("completed", True)
        assert job(lambda ctx: server.get()).wait().status == "blocked"
    finally:
        sentry_sdk.get_client().close()
        sentry_sdk.get_global_scope().set_client(None)


def test_a_run_of_an_earlier_format_goes_on_and_the_check_reports_its_code(durable):
    mark("new")
    run = job(bills_everyone)
    Run.objects.update(format=2)
    durable.drain()
    with pytest.raises(CommandError, match="Moving a line into a step is such a change"):
        call_command("durable", "check", stdout=(output := StringIO()))
    assert f"a new run would be blocked: {line_of(bills_everyone, 1)} queries" in output.getvalue()
    durable.advance("1s")
    assert run.wait().status == "completed"


def test_a_blocked_run_goes_on_once_the_query_is_in_a_step(durable, redeploy):
    run = start(broken := workflow(name="job")(lambda ctx: Mark.objects.count())).wait()
    redeploy(broken)
    workflow(name="job")(lambda ctx: ctx.step(Mark.objects.count))
    durable.advance("1m")
    assert run.wait().result == 0
