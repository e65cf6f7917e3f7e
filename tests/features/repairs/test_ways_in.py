"""A retry finds its checkpoint by what the run recorded, and follows one set of rules from every way in."""

import io
import json

import pytest
from django.core.management import call_command

from django_durable import ConfigError, Limit, StepError, get_run, retry, workflow
from django_durable.models import Run
from tests.app.flows.worker import mark
from tests.helpers.releases import upgrade_rows
from tests.helpers.shorthand import job, marks


@pytest.fixture
def broken():
    """The steps and key functions fail until this is cleared."""
    return ["broken"]


@pytest.fixture
def send(broken):
    def send():
        if broken:
            raise ConnectionError("down")
        return "sent"

    return send


def as_format_2_left_it():
    Run.objects.update(failed_position=None, cause_position=None)
    upgrade_rows()


@pytest.mark.parametrize("is_stored_earlier", [False, True])
@pytest.mark.parametrize("call", ["child", "map", "branch", "finally"])
def test_a_parent_completes_once_its_childs_key_function_is_mended(durable, broken, call, is_stored_earlier):
    child = workflow(name="child", limit=Limit("keyed", concurrency=1, key=lambda n: 1 // (not broken)))(
        lambda ctx, n: n
    )

    def parent(ctx):
        if call == "map":
            return ctx.map(child, [7])[0]
        if call == "branch":
            return ctx.parallel([lambda: ctx.sleep("1h"), lambda: ctx.start_child(child, 7).wait()])[1]
        try:
            return ctx.start_child(child, 7).wait()
        finally:
            if call == "finally":
                ctx.step(mark, "cleaned")

    run = job(parent).wait()
    assert run.status == "failed" and "key function" in run.error
    if is_stored_earlier:
        as_format_2_left_it()
    broken.clear()
    assert retry(run.id, force=call == "finally")
    durable.advance("2h")
    assert get_run(run.id).result == 7


def test_the_failure_is_found_whatever_the_errors_text_says(durable, broken, send):
    def flow(ctx):
        try:
            return ctx.step(send)
        except StepError as error:
            ctx.step(mark, "refund")
            # This alone is more than a run's error keeps.
            raise ValueError("long " * 20_000) from error

    run = job(flow).wait()
    Run.objects.update(error="ValueError: reworded")
    broken.clear()
    assert retry(run.id, force=True) and run.wait().result == "sent"


def test_an_error_that_only_quotes_a_failure_reopens_nothing(durable, send):
    def flow(ctx):
        try:
            ctx.step(send)
        except StepError as error:
            text = str(error)
        ctx.step(mark, "handled")
        raise ConfigError(text)

    run = job(flow).wait()
    assert retry(run.id, force=True) and run.wait().status == "failed"
    assert marks() == ["handled"]


def by_route(client, run, **options):
    return client.post(f"/durable/runs/{run.id}/retry", options, content_type="application/json").json()


def by_command(client, run, **options):
    out = io.StringIO()
    flags = [f"--{name.replace('_', '-')}" for name in options]
    call_command("durable", "retry", run.id, "--json", "--noinput", *flags, stdout=out)
    return json.loads(out.getvalue())


@pytest.fixture
def failed(durable, broken, send):
    """A run that made a `finally` step after its failure, whose cause has been mended since."""

    def flow(ctx):
        try:
            return ctx.step(send)
        finally:
            ctx.step(mark, "unlock")

    run = job(flow).wait()
    broken.clear()
    return run


@pytest.mark.parametrize("way_in", [by_route, by_command])
class TestAfterAFinallyStep:
    def test_a_plain_retry_is_refused_with_the_remedy(self, admin_client, failed, way_in):
        answer = way_in(admin_client, failed)
        assert (answer["retried"], answer["set_aside"], get_run(failed.id).status) == (False, [], "failed")
        assert "Steps followed the failure (mark)" in answer["reason"] and "force" in answer["reason"]

    def test_force_sets_that_step_aside(self, admin_client, failed, way_in):
        answer = way_in(admin_client, failed, force=True)
        assert answer == {"id": failed.id, "retried": True, "reason": None, "set_aside": ["mark"]}
        assert (failed.wait().result, marks()) == ("sent", ["unlock", "unlock"])

    def test_as_is_replays_the_history(self, admin_client, failed, way_in):
        assert way_in(admin_client, failed, as_is=True)["retried"] and get_run(failed.id).status == "pending"
        assert (failed.wait().status, marks()) == ("failed", ["unlock"])


@pytest.mark.parametrize("body", [{"force": "yes"}, {"forced": True}, {"force": True, "as_is": True}, [True]])
def test_the_route_refuses_options_that_it_does_not_know(admin_client, failed, body):
    response = admin_client.post(f"/durable/runs/{failed.id}/retry", body, content_type="application/json")
    assert (response.status_code, get_run(failed.id).status) == (400, "failed")
