"""The OpenTelemetry and Prometheus integrations, against their real SDKs."""

import asyncio
from urllib.request import ProxyHandler, build_opener

import pytest
from django.core.management import call_command
from django.db.backends.signals import connection_created
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest, start_http_server
from prometheus_client.parser import text_string_to_metric_families

from django_durable import RetryAfter, current_step, start, step, tick, workflow
from django_durable.contrib.prometheus import DurableCollector
from tests.helpers.shorthand import job

tracer = trace.get_tracer("shop")


@pytest.fixture(scope="session")
def exporter():
    # OpenTelemetry lets a process set its provider once.
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(memory := InMemorySpanExporter()))
    return memory


@pytest.fixture
def spans(exporter, settings):
    settings.DURABLE = {"MIDDLEWARE": ["django_durable.contrib.opentelemetry.TracingMiddleware"]}
    exporter.clear()
    return exporter.get_finished_spans


@step(retries=1, backoff="1m")
def flaky():
    if current_step().attempt == 1:
        raise ConnectionError("not yet")


def test_each_pass_and_real_attempt_is_a_span_that_links_to_the_request(durable, spans):
    with tracer.start_as_current_span("request") as request:
        run = job(lambda ctx: [ctx.step(flaky), ctx.sleep("1h"), ctx.step(int), ctx.sleep("1h")])
    with tracer.start_as_current_span("another request"):
        durable.advance("90m")
    call_command("durable", "check")
    ours = spans()[1:-1]
    assert [each.name for each in ours] == ["flaky", "job", "flaky", "job", "int", "job"]
    assert [each.status.status_code for each in ours] == [StatusCode.ERROR, *[StatusCode.UNSET] * 5]
    assert [each.parent for each in ours] == [one for each in ours[1::2] for one in (each.context, None)]
    assert [each.attributes["durable.attempt"] for each in ours[::2]] == [1, 2, 1]
    origin = request.get_span_context()
    assert {
        (each.attributes["durable.run_id"], link.context.trace_id, link.context.span_id)
        for each in ours
        for link in each.links or [None]
    } == {(run.id, origin.trace_id, origin.span_id)}


def test_the_pass_in_which_a_run_fails_is_an_error_with_the_steps_exception(durable, spans):
    job(lambda ctx: ctx.step(divmod, 1, 0)).wait()
    last = spans()[-1]
    assert (last.name, last.status.status_code, last.links) == ("job", StatusCode.ERROR, ())
    assert last.events[0].attributes["exception.type"] == "ZeroDivisionError"
    assert [each.attributes["error.type"] for each in spans()[-2:]] == ["ZeroDivisionError"] * 2


def test_a_steps_own_spans_are_its_children_in_any_thread(transactional_db, spans):
    @step(timeout="30s")
    def timed():
        tracer.start_span("in timed").end()

    async def awaited():
        tracer.start_span("in awaited").end()

    async def flow(ctx):
        await asyncio.gather(ctx.step(timed), ctx.step(awaited))

    job(flow), tick()
    names = {each.context.span_id: each.name.rpartition(".")[2] for each in spans()}
    parents = {names[each.context.span_id]: each.parent and names[each.parent.span_id] for each in spans()}
    assert parents == {"in timed": "timed", "in awaited": "awaited", "timed": "job", "awaited": "job", "job": None}


def test_real_attempts_are_timed_and_their_failures_counted(durable, settings):
    settings.DURABLE = {"MIDDLEWARE": ["django_durable.contrib.prometheus.MetricsMiddleware"]}
    start(workflow(name="measured")(lambda ctx: [ctx.step(flaky), ctx.sleep("1h")]))
    durable.advance("2h")
    labels = {"workflow": "measured", "step": "flaky"}
    assert REGISTRY.get_sample_value("durable_step_duration_seconds_count", labels) == 2
    assert REGISTRY.get_sample_value("durable_step_failures_total", {**labels, "error": "ConnectionError"}) == 1


def test_a_step_that_is_put_off_has_not_failed(durable, spans, settings):
    def busy():
        raise RetryAfter("1h")

    settings.DURABLE = {
        "MIDDLEWARE": [*settings.DURABLE["MIDDLEWARE"], "django_durable.contrib.prometheus.MetricsMiddleware"]
    }
    job(lambda ctx: ctx.step(busy)), durable.drain()
    assert [each.status.status_code for each in spans()] == [StatusCode.UNSET] * 2
    assert b"RetryAfter" not in generate_latest()


def test_registering_the_collector_makes_no_query():
    CollectorRegistry(auto_describe=True).register(DurableCollector())


def test_a_scrape_has_the_overviews_figures_and_leaves_no_connection_open(transactional_db):
    def refuse(why):
        raise ValueError(why)

    flow = workflow(name="job")(lambda ctx, why: ctx.step(step(name="refuse")(refuse), why))
    start(flow, "no stock"), start(flow, "no card"), tick(), start(flow, "later", queue="slow")
    (registry := CollectorRegistry()).register(DurableCollector())
    opened = []
    connection_created.connect(note := lambda connection, **kwargs: opened.append(connection))
    server, _ = start_http_server(0, "127.0.0.1", registry)
    try:
        text = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{server.server_port}").read().decode()
    finally:
        server.shutdown(), server.server_close(), connection_created.disconnect(note)
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    found = {(each.name.removeprefix("durable_"), *sorted(each.labels.values())): each.value for each in samples}
    assert found.items() >= {
        (("runs", "failed"), 2),
        (("workers",), 0),
        (("queue_due_runs", "slow"), 1),
        (("queue_due_runs", "default"), 0),
        (("unserved_runs", "job", "slow"), 1),
        (("runs_ended_last_day", "failed"), 2),
        (("failures", "failed", "job", "refuse"), 2),
    }
    assert found["queue_oldest_due_seconds", "slow"] > 0 and len(found) == len(samples)
    assert [each.connection for each in opened] == [None]
