"""Webhooks, through their route."""

import base64
import gzip
import json
import threading
from dataclasses import dataclass
from decimal import Decimal

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.http import HttpResponseForbidden
from hypothesis import given
from hypothesis import strategies as st

from django_durable import (
    ConfigError,
    SignalTimeoutError,
    cancel,
    get_event,
    get_run,
    mint_webhook,
    retry,
    revoke_webhook,
    start,
    workflow,
)
from django_durable.models import Webhook
from django_durable.verifiers import StandardWebhooks
from testproject.provider.workflows import signed_headers
from tests.helpers.processes import in_thread
from tests.helpers.providers import FORM, JSON, buffered, post


@pytest.fixture
def listener(durable):
    """Starts a run that returns its first callbacks, and gives its hook's URL."""

    @workflow
    def listens(ctx, options):
        hook = ctx.webhook(**options["hook"])
        ctx.set_event("url", hook.url)
        ctx.sleep(options["nap"])
        return [hook.wait() for _ in range(options["count"])]

    def begin(count=1, nap=0, **hook):
        run = start(listens, {"count": count, "nap": nap, "hook": hook})
        durable.drain()
        return run, get_event(run.id, "url")

    return begin


def test_a_hook_is_unguessable_absolute_and_stable_on_replay(durable):
    seen = []

    @workflow
    def mints(ctx):
        one, other = ctx.webhook(), ctx.webhook()
        seen.append((one.token, one.url, other.token))
        ctx.sleep("1s")

    start(mints)
    durable.advance("1s")
    (token, url, other), again, _ = seen
    assert again == (token, url, other)
    assert url == f"http://127.0.0.1:8000/durable/webhooks/{token}"
    assert len(token) == 64 and token != other and Webhook.objects.count() == 2


def test_callbacks_are_returned_in_order_even_if_they_come_before_the_wait(durable, listener):
    run, url = listener(count=3, nap="1h")
    assert [post(url, body).status_code for body in (b"1", b"2")] == [202, 202]
    durable.advance("1h")
    assert post(f"{url}/", b"3").status_code == 202
    assert run.wait().result == [1, 2, 3]


def test_a_wait_takes_a_timeout_and_a_schema(durable):
    @dataclass
    class Paid:
        amount: Decimal

    @workflow
    def typed(ctx):
        hook = ctx.webhook()
        with pytest.raises(SignalTimeoutError):
            hook.wait(timeout="1h")
        return hook.wait(schema=Paid) == Paid(Decimal("1.10"))

    run = start(typed)
    durable.advance("1h")
    post(Webhook.objects.get().url, b'{"amount": "1.10"}')
    assert run.wait().result is True


@pytest.mark.parametrize("method", ["GET", "HEAD", "PUT", "PATCH", "OPTIONS"])
def test_a_link_scanner_consumes_nothing(listener, client, method):
    run, url = listener()
    assert client.generic(method, url).status_code == 405
    assert (get_run(run.id).due_at, buffered()) == (None, [])


def test_the_route_reaches_nothing_but_minted_tokens(listener, durable):
    run, url = listener()
    start("awaits", "approve:42")
    durable.drain()
    guesses = [run.id, "approve:42", Webhook.objects.get().signal_token, url[-64:].upper(), "%00", "x" * 5000, "a/b"]
    assert {post(f"/durable/webhooks/{guess}").status_code for guess in guesses} == {404}
    assert (durable.drain(), buffered()) == (0, [])


def test_an_ended_run_is_gone_until_it_is_retried(durable):
    @workflow
    def impatient(ctx):
        return ctx.webhook().wait(timeout="1h")

    run = start(impatient)
    durable.advance("1h")
    url = Webhook.objects.get().url
    assert (post(url).status_code, buffered()) == (410, [])
    retry(run.id)
    assert post(url, b"7").status_code == 202
    assert run.wait().result == 7


@pytest.mark.parametrize("compensate", [False, True])
def test_a_cancelled_run_is_gone(listener, compensate):
    run, url = listener()
    cancel(run.id, compensate=compensate)
    assert post(url).status_code == 410


def test_a_minted_hook_signals_an_ordinary_token_until_it_expires_or_is_revoked(durable):
    run = start("awaits", "paid:1")
    expiring, revoked = mint_webhook("paid:1", expires="1h"), mint_webhook("paid:1")
    assert post(expiring.url, b'"yes"').status_code == 202
    assert run.wait().result == "yes"
    durable.advance("1h")
    assert post(expiring.url, b'"yes"').status_code == 410
    assert (revoke_webhook(revoked.token), revoke_webhook(revoked.token)) == (True, False)
    assert (post(revoked.url).status_code, buffered()) == (410, [])


@pytest.mark.parametrize("options", [{"token": "durable:x"}, {"verifier": "none"}, {"expires": 30}, {"dedupe": "no"}])
def test_a_bad_hook_is_not_minted(db, options):
    with pytest.raises(ConfigError):
        mint_webhook(**{"token": "t", **options})
    assert not Webhook.objects.exists()


@pytest.mark.parametrize("header", ["webhook-id", "svix-id", "X-GitHub-Delivery", "Idempotency-Key"])
def test_a_repeated_id_is_delivered_once_and_another_id_is_no_repeat(listener, durable, header):
    run, url = listener(count=3)
    codes = []
    for key in "aabac":
        codes.append(post(url, b"1", **{header: key}).status_code)
        durable.drain()
    assert codes == [202, 200, 202, 200, 202]
    assert (run.wait().result, buffered()) == ([1, 1, 1], [])
    assert [post(url, b"1", **{header: key}).status_code for key in "cd"] == [200, 410]


def test_with_dedupe_and_no_id_only_the_previous_body_within_a_day_is_a_repeat(durable):
    url = mint_webhook("t", dedupe=True).url
    assert [post(url, body).status_code for body in (b"1", b"1", b"2", b"1")] == [202, 200, 202, 202]
    durable.advance("23h 59m")
    assert post(url, b"1").status_code == 200
    durable.advance("1m")
    assert post(url, b"1").status_code == 202
    assert buffered() == [1, 2, 1, 1]


@pytest.mark.parametrize("raw", [False, True])
def test_with_no_id_another_query_string_is_no_repeat(db, raw):
    url = mint_webhook("t", raw=raw, dedupe=True).url
    assert [post(f"{url}?status={each}", b"").status_code for each in ("queued", "paid", "paid")] == [202, 202, 200]


def test_dedupe_false_turns_off_only_the_body_rule(listener):
    _, url = listener(count=9, dedupe=False)
    assert [post(url).status_code for _ in range(2)] == [202, 202]
    assert [post(url, **{"webhook-id": "a"}).status_code for _ in range(2)] == [202, 200]


@pytest.mark.parametrize("headers", [{}, {"webhook-id": "same"}])
def test_five_copies_at_once_are_one_delivery(transactional_db, headers):
    url, together = mint_webhook("t", dedupe=True).url, threading.Barrier(5)

    def call():
        together.wait()
        return post(url, b"1", **headers).status_code

    assert sorted(each.result() for each in [in_thread(call) for _ in range(5)]) == [200, 200, 200, 200, 202]
    assert buffered() == [1]


@pytest.mark.parametrize(
    ("content_type", "body", "value"),
    [
        (JSON, b'{"b": 1, "a": "\xc3\xa9"}', {"b": 1, "a": "é"}),
        ("Application/JSON; charset=UTF-8", b'\xef\xbb\xbf{"a": 1}\r\n', {"a": 1}),
        (JSON, b'\xef\xbb\xbf{"a": 1}', {"a": 1}),
        ('application/json; charset="iso-8859-1"', b'"\xe9"', "é"),
        ("application/json; charset=utf-16", '["é"]'.encode("utf-16"), ["é"]),
        ("application/cloudevents+json", b'{"a": "\\u0000"}', {"a": "\0"}),
        (JSON, b" ", None),
        (FORM, b"a=1&b=x+y&a=2&empty=&%C3%A9=%C3%A9", {"a": ["1", "2"], "b": "x y", "empty": "", "é": "é"}),
        (f"{FORM}; charset=windows-1252", b"name=Ren%E9", {"name": "René"}),
        (FORM, b'{"sent": "by curl -d"}', {"sent": "by curl -d"}),
        (FORM, b'"yes"', "yes"),
        (FORM, b"[a]=1", {"[a]": "1"}),
        ("text/plain", b'{"not": "parsed"}', '{"not": "parsed"}'),
        ("text/plain; charset=iso-8859-1", b"caf\xe9\r\n", "café\r\n"),
        ("application/xml", b"\xef\xbb\xbf<paid id='1'/>", "<paid id='1'/>"),
        ("", b"", ""),
    ],
)
def test_a_body_is_read_as_providers_send_it(db, content_type, body, value):
    assert post(mint_webhook("t").url, body, content_type).status_code == 202
    assert json.dumps(buffered()) == json.dumps([value])


def test_multipart_keeps_repeated_fields_and_files(db, client):
    parts = {"to": ["a", "é"], "one": "1", "file": SimpleUploadedFile("x.bin", b"\xff\0", "image/png")}
    assert client.post(mint_webhook("t").url, parts).status_code == 202
    file = {"filename": "x.bin", "content_type": "image/png", "base64": "/wA="}
    assert buffered() == [{"to": ["a", "é"], "one": "1", "file": file}]


REFUSED = {
    "malformed": (JSON, b'{"a": ', {}, 400),
    "nan": (JSON, b"NaN", {}, 400),
    "infinite": (JSON, b"1e999", {}, 400),
    "deep": (JSON, b"[" * 100_000, {}, 400),
    "past the depth limit": (JSON, b"[" * 102 + b"]" * 102, {}, 400),
    "endless number": (JSON, b"9" * 100_000, {}, 400),
    "binary": ("application/octet-stream", b"\xff\xfe\xfa", {}, 400),
    "wrong charset in a form": (FORM, b"name=Ren%E9", {}, 400),
    "no boundary": ("multipart/form-data", b"x", {}, 400),
    "large": ("text/plain", b"x" * (2 * 2**20 + 1), {}, 413),
    "very large": (JSON, b" " * (3 * 2**20), {}, 413),
    "large once stored": ("text/plain", "é".encode() * 500_000, {}, 413),
    "unknown encoding": (JSON, b"{}", {"Content-Encoding": "br"}, 415),
    "compressed twice": (JSON, gzip.compress(gzip.compress(b"{}")), {"Content-Encoding": "gzip, gzip"}, 415),
    "endless exponent": (JSON, b"1e-" + b"9" * 30, {}, 400),
    "chunked": (JSON, b"", {"Transfer-Encoding": "chunked"}, 411),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_body_that_cannot_be_read_is_refused_and_nothing_is_stored(db, case):
    content_type, body, headers, status = REFUSED[case]
    response = post(mint_webhook("t").url, body, content_type, **headers)
    assert (response.status_code, list(response.json())) == (status, ["error", "detail"])
    assert (buffered(), Webhook.objects.get().last_called_at) == ([], None)


@given(
    kind=st.sampled_from([JSON, FORM, "text/xml", "multipart/form-data; boundary=b", ""]),
    charset=st.sampled_from(["", "; charset=utf-16", "; charset=hex", "; charset=nope", "; charset=", ";;="]),
    body=st.binary() | st.text().map(str.encode) | st.binary().map(lambda part: b"--b\r\n" + part + b"\r\n--b--"),
)
def test_no_body_is_a_server_error(db, kind, charset, body):
    assert post(mint_webhook("t").url, body, kind + charset).status_code in (202, 400)


def test_standard_webhooks_accepts_only_a_fresh_signature_of_this_body(durable, listener):
    run, url = listener(verifier="provider")
    stale = signed_headers("old", "1")
    durable.advance("6m")
    good = signed_headers("id", "1")
    wrong = [(b"2", good), (b"1", {}), (b"1", stale), (b"1", {**good, "webhook-id": "x"})]
    wrong.append((b"1", {**good, "webhook-signature": "é"}))
    assert {post(url, body, **headers).status_code for body, headers in wrong} == {401}
    assert post(url, b"1", **good).status_code == 202
    assert run.wait().result == [1]


def test_standard_webhooks_takes_two_secrets_and_refuses_a_bad_one(db, settings):
    other = "whsec_" + base64.b64encode(b"another secret").decode()
    settings.DURABLE = {"BASE_URL": "http://testserver", "WEBHOOK_VERIFIERS": {}}
    settings.DURABLE["WEBHOOK_VERIFIERS"]["both"] = StandardWebhooks(other, f" {settings.PROVIDER_SECRET}\n")
    assert post(mint_webhook("t", verifier="both").url, b"1", **signed_headers("id", "1")).status_code == 202
    for secret in ("", None, "whsec_", "whsec_a"):
        with pytest.raises(ConfigError, match="whsec_"):
            StandardWebhooks(secret)


@pytest.mark.parametrize("verifier", [lambda r: False, lambda r: None, lambda r: HttpResponseForbidden(), int])
def test_a_verifier_that_does_not_return_true_refuses(db, settings, verifier):
    settings.DURABLE = {"BASE_URL": "http://testserver", "WEBHOOK_VERIFIERS": {"own": verifier}}
    assert (post(mint_webhook("t", verifier="own").url).status_code, buffered()) == (401, [])


def test_a_verifier_that_was_removed_lets_nothing_through(db, settings):
    url = mint_webhook("t", verifier="provider").url
    settings.DURABLE = {}
    assert (post(url).status_code, buffered()) == (503, [])


def test_a_site_that_requires_logins_still_takes_callbacks(db, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.contrib.auth.middleware.LoginRequiredMiddleware"]
    assert post(mint_webhook("t").url).status_code == 202


def test_a_callback_whose_run_is_restarted_meanwhile_is_told_that_it_is_gone(durable, settings):
    def restarts(request):
        return bool(start(hooked, run_id="r", restart=True))

    settings.DURABLE = {**settings.DURABLE, "WEBHOOK_VERIFIERS": {"restarts": restarts}}
    hooked = workflow(name="hooked")(lambda ctx: ctx.webhook(verifier="restarts").url)
    assert post(start(hooked, run_id="r").wait().result, b"1").status_code == 410
