"""No callback is dropped, misread or answered with something else than its function's answer."""

import json
import logging
from urllib.parse import urlencode

import pytest
from django.http import HttpResponse, JsonResponse
from django.test import RequestFactory

from django_durable import bounds, mint_webhook, revoke_webhook, signal, webhook_endpoint
from django_durable.models import Run, Webhook
from django_durable.verifiers import GitHub
from tests.app.models import Mark
from tests.helpers.providers import FORM, JSON, NEW, buffered, github_headers, post
from tests.helpers.shorthand import job, marks


@pytest.fixture
def endpoint(db, settings):
    """Make a function that posts to an endpoint of `fn`, as GitHub does."""
    settings.DURABLE = {**settings.DURABLE, "WEBHOOK_VERIFIERS": {"github": GitHub(NEW)}}

    def make(fn):
        view = webhook_endpoint(verifier="github")(fn)

        def send(id, body=b"{}", content_type=JSON):
            return view(RequestFactory().generic("POST", "/", body, content_type, headers=github_headers(body, id)))

        return send

    return make


@pytest.mark.parametrize(("format", "statuses"), [(3, [202, 202, 202]), (2, [202, 200, 200])])
def test_equal_callbacks_are_all_delivered_unless_the_run_is_an_earlier_one(durable, format, statuses):
    def watches(ctx):
        hook = ctx.webhook()
        return len([hook.wait() for _ in range(3)])

    run = job(watches)
    Run.objects.update(format=format)
    answers = []
    for _ in range(3):
        durable.advance("50m")
        answers.append(post(Webhook.objects.get().url, b"").status_code)
    durable.drain()
    assert (answers, run.checkpoints.filter(kind="callback", status="completed").count()) == (
        statuses,
        statuses.count(202),
    )


def test_a_minted_hook_delivers_equal_callbacks(db):
    url = mint_webhook("t").url
    assert ([post(url, b"1").status_code for _ in range(2)], buffered()) == ([202, 202], [1, 1])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_response_that_is_no_success_is_sent_and_rolls_back(endpoint, is_async):
    statuses = [503, 200]

    def handles(request, event):
        Mark.objects.create(key="handled")
        return JsonResponse({"challenge": "abc"}, status=statuses.pop(0))

    async def handles_async(request, event):
        await Mark.objects.acreate(key="handled")
        return JsonResponse({"challenge": "abc"}, status=statuses.pop(0))

    send = endpoint(handles_async if is_async else handles)
    assert (send("d1").status_code, marks()) == (503, [])
    assert (json.loads(send("d1").content), marks()) == ({"challenge": "abc"}, ["handled"])
    assert (json.loads(send("d1").content), marks()) == ({"duplicate": True}, ["handled"])


def test_an_empty_response_is_sent_too(endpoint):
    assert endpoint(lambda request, event: HttpResponse(status=204))("d1").status_code == 204


def test_githubs_default_form_is_read_as_its_json(endpoint):
    body = urlencode({"payload": '{"action": "opened"}'}).encode()
    assert endpoint(lambda request, event: signal("t", event))("d1", body, FORM).status_code == 202
    post(mint_webhook("t").url, body, FORM, **{"X-GitHub-Event": "issues"})
    # Another sender's form stays a form.
    post(mint_webhook("t").url, body, FORM)
    assert buffered() == [{"action": "opened"}, {"action": "opened"}, {"payload": '{"action": "opened"}'}]


def test_a_hook_that_was_minted_by_an_earlier_release_gets_githubs_form_as_it_is(db):
    url = mint_webhook("t").url
    Webhook.objects.update(unwraps_forms=None)
    post(url, b"payload=1", FORM, **{"X-GitHub-Event": "issues"})
    assert buffered() == [{"payload": "1"}]


def test_a_signed_body_under_a_new_id_runs_once_and_does_not_use_up_that_id(endpoint):
    send = endpoint(lambda request, event: signal("t", event))
    answers = [send(id, body).status_code for id, body in [("d1", b"1"), ("d2", b"1"), ("d2", b"2")]]
    assert (answers, buffered()) == ([202, 200, 202], [1, 2])


def test_a_hook_that_nothing_reads_refuses_more_until_a_run_has_taken_some(durable, monkeypatch):
    monkeypatch.setattr(bounds, "UNREAD_CALLBACKS", 2)
    url = mint_webhook("t").url
    answers = [post(url, b"1", **{"webhook-id": id}).status_code for id in "abca"]
    assert answers == [202, 202, 429, 200]
    job(lambda ctx: ctx.wait_for_signal("t")).wait()
    assert post(url, b"1", **{"webhook-id": "c"}).status_code == 202


def test_a_hooks_url_is_in_no_log_and_not_in_the_events_route(durable, client, staff, caplog):
    def leaks(ctx):
        hook = ctx.webhook()
        ctx.set_event("url", hook.url)
        ctx.logger.warning("Call %s", hook.url)
        ctx.step(refuses, hook.url)

    def refuses(url):
        raise ValueError(f"Cannot register {url}")

    caplog.set_level(logging.INFO)
    run = job(leaks).wait()
    hook = Webhook.objects.get()
    revoke_webhook(hook.token)
    assert (post(hook.url).status_code, client.get(hook.url).status_code) == (410, 405)
    assert hook.token not in caplog.text and caplog.text.count("webhooks/[secret]") >= 5
    client.force_login(staff("viewer", "view_run"))
    assert client.get(f"/durable/runs/{run.pk}/events/url").json()["value"].endswith("webhooks/[secret]")
    client.force_login(staff("minter", "view_run", "add_webhook"))
    assert client.get(f"/durable/runs/{run.pk}/events/url").json()["value"] == hook.url
