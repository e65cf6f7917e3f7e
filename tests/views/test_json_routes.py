"""The JSON routes. Who may use them is in tests/admin/test_permissions.py."""

from urllib.parse import quote

import pytest
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.test import Client
from django.urls import reverse

from django_durable import get_run, start, workflow
from django_durable.models import BufferedSignal, Run, Webhook

AWKWARD = ["a/b", "a:b c", "é/ü?#%2F", "x/cancel", "x/events/y", "x/updates/cancel", "line\nbreak\n", "<b>", "slash/"]


@pytest.fixture
def api(admin_client, durable):
    def call(method, path, body="", **headers):
        response = getattr(admin_client, method)(f"/durable/{path}", body, content_type="application/json", **headers)
        return response.status_code, response.json()

    return call


@pytest.fixture
def quota(durable):
    @workflow
    def quota(ctx, limit: int):
        while True:
            ctx.set_event("limit", limit)
            limit = ctx.on_update("limit")

    @quota.validator("limit")
    def positive(run, payload):
        if payload < 0:
            raise ValidationError("Too low.")

    return quota


def test_a_run_is_started_once_signalled_and_read(api, durable):
    body = {"workflow": "awaits", "input": "go", "run_id": "r"}
    assert [api("post", "runs", body)[0] for _ in range(2)] == [201, 200]
    durable.drain()
    assert api("post", "signals/go", {"a": 1}) == (200, {"delivered": True, "run_id": "r", "duplicate": False})
    durable.drain()
    status, run = api("get", "runs/r")
    assert (status, run["status"], run["input"], run["result"]) == (200, "completed", "go", {"a": 1})
    assert [(each["name"], each["status"]) for each in run["checkpoints"]] == [("go", "completed")]


def test_a_start_can_carry_a_signal(api):
    body = {"workflow": "awaits", "input": "go", "run_id": "r", "signal": {"token": "go", "payload": 0}}
    assert api("post", "runs/", body)[0] == 201
    assert get_run("r").wait().result == 0


def test_a_start_with_a_signal_needs_the_permission_to_signal(client, staff):
    client.force_login(staff("starter", "add_run"))
    body = {"workflow": "quick", "run_id": "r", "signal": {"token": "approve:1"}}
    assert client.post("/durable/runs", body, content_type="application/json").status_code == 403
    assert not Run.objects.exists() and not BufferedSignal.objects.exists()


def test_a_signal_is_buffered_once_under_its_key(api):
    assert [api("post", "signals/t", HTTP_IDEMPOTENCY_KEY="k")[0] for _ in range(2)] == [202, 200]
    assert BufferedSignal.objects.get().payload is None


def test_json_is_read_whatever_curl_calls_it(admin_client):
    admin_client.post("/durable/signals/t", '{"a": 1}', content_type="application/x-www-form-urlencoded")
    assert BufferedSignal.objects.get().payload == {"a": 1}


def test_a_rejected_update_is_422_with_its_reason(api, quota):
    start(quota, 1, run_id="r")
    status, body = api("post", "runs/r/updates/limit", "-1")
    assert (status, body["error"], body["detail"]) == (422, "rejected", "Too low.")


@pytest.mark.parametrize("name", AWKWARD)
def test_any_id_or_token_works_in_every_route(api, durable, quota, name):
    start(quota, 1, run_id=name)
    path = f"runs/{quote(name, safe='')}"
    assert api("post", f"{path}/updates/limit", "5") == (200, {"accepted": True, "reason": None})
    durable.drain()
    assert api("get", f"{path}/events/limit") == (200, {"key": "limit", "value": 5})
    assert api("get", path)[1]["id"] == name
    status, answer = api("post", f"{path}/retry")
    assert (status, answer["id"], answer["retried"]) == (200, name, False) and "nothing to retry" in answer["reason"]
    assert api("post", reverse("django_durable:cancel", args=[name]).removeprefix("/durable/"))[1]["cancelled"]
    api("post", f"signals/{quote(name)}")
    assert BufferedSignal.objects.get().token == name


def test_a_final_slash_is_ignored_or_refused_where_it_would_misroute(api, durable, quota):
    start("awaits", "go", run_id="r"), start(quota, 1, run_id="q")
    durable.drain()
    for path in ("signals/go/", "runs/q/updates/limit/"):
        status, answer = api("post", path, "1")
        assert status == 400 and "final slash" in answer["detail"]
    assert not BufferedSignal.objects.exists()
    assert api("get", "runs/r/")[1]["id"] == "r"
    assert api("post", "runs/r/cancel/") == (200, {"id": "r", "cancelled": True})


def test_an_update_is_sent_once_under_its_key(api, quota):
    start(quota, 1, run_id="q")
    assert [api("post", "runs/q/updates/limit", "5", headers={"Idempotency-Key": "k"})[0] for _ in "ab"] == [200, 200]
    assert BufferedSignal.objects.count() == 1


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/x-www-form-urlencoded", '"' + "&" * 2000 + '"'),
        ("application/x-www-form-urlencoded; charset=latin-1", "1"),
        ("multipart/form-data", "1"),
    ],
)
def test_a_body_that_django_cannot_read_as_a_form_gets_an_error_in_json(admin_client, kind, body):
    response = admin_client.generic("POST", "/durable/signals/t", body, content_type=kind)
    assert (response.status_code, response.json()["error"]) == (400, "malformed_body")


def test_a_path_that_could_mean_two_runs_changes_neither(api):
    start("quick", run_id="x"), start("quick", run_id="x/updates")
    assert api("post", "runs/x/updates/cancel")[0] == 409
    assert Run.objects.filter(status="pending").count() == 2


def test_the_list_is_filtered_and_paged_without_gaps(api):
    ids = [start("quick").id for _ in range(7)]
    start("heavy")
    seen, path = [], "runs?workflow=quick&status=pending&limit=3"
    while path:
        page = api("get", path)[1]
        seen += [run["id"] for run in page["runs"]]
        path = page["next"] and page["next"].removeprefix("/durable/")
    assert seen == sorted(ids, reverse=True)


def test_a_webhook_is_minted_and_revoked(api, settings):
    settings.DURABLE = {}
    status, hook = api("post", "webhooks", {"token": "t", "expires": "1 day"})
    assert (status, hook["url"]) == (201, f"http://testserver/durable/webhooks/{hook['token']}")
    assert api("post", f"webhooks/{hook['token']}", "1")[0] == 202
    assert api("delete", f"webhooks/{hook['token']}") == (200, {"revoked": True})
    assert api("post", f"webhooks/{hook['token']}", "2")[0] == 410


def test_a_runs_document_does_not_give_away_its_webhook(api, durable):
    @workflow
    def mints(ctx):
        ctx.webhook().wait()

    start(mints, run_id="r")
    durable.drain()
    assert Webhook.objects.get().token not in str(api("get", "runs/r"))


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "code"),
    [
        ("post", "signals/t", "{oops", 400, "invalid_payload"),
        ("post", "signals/durable:x", "", 400, "invalid_argument"),
        ("post", "signals/", "", 400, "invalid_argument"),
        ("post", "signals/%00", "", 400, "invalid_argument"),
        ("post", "runs", "[]", 400, "invalid_argument"),
        ("post", "runs", {"workflow": "quick", "inptu": 1}, 400, "invalid_argument"),
        ("post", "runs", {"workflow": ["quick"]}, 400, "invalid_argument"),
        ("post", "runs", {"workflow": "quick", "run_id": 7}, 400, "invalid_argument"),
        ("post", "runs", {"workflow": "quick", "signal": {"token": "t"}}, 400, "invalid_argument"),
        ("post", "runs", {"workflow": "quick", "run_id": "n", "signal": "t"}, 400, "invalid_argument"),
        ("post", "runs", {"workflow": "quick", "input": {}}, 400, "invalid_payload"),
        ("post", "runs", {"workflow": "quack"}, 404, "workflow_not_found"),
        ("post", "runs", {"workflow": "heavy", "run_id": "r"}, 409, "run_conflict"),
        ("post", "runs/none/cancel", "", 404, "run_not_found"),
        ("post", "runs/r/cancel", {"compensate": "no"}, 400, "invalid_argument"),
        ("post", "runs/r", "", 405, "method_not_allowed"),
        ("get", "runs/r/events/none", "", 404, "event_not_found"),
        ("get", "runs/none/events/key", "", 404, "run_not_found"),
        ("get", "runs?status=done", "", 400, "invalid_argument"),
        ("get", "runs?workflow=%00", "", 400, "invalid_argument"),
        ("get", "runs?limit=0", "", 400, "invalid_argument"),
        ("get", "runs?cursor=x", "", 400, "invalid_argument"),
        ("get", "signals/t", "", 405, "method_not_allowed"),
        ("post", "webhooks", {"token": "t", "expires": 30}, 400, "invalid_argument"),
        ("post", "webhooks", {"token": "t", "verifier": {}}, 400, "invalid_argument"),
        ("delete", "webhooks/none", "", 404, "webhook_not_found"),
    ],
)
def test_a_bad_request_gets_a_code_and_changes_nothing(api, method, path, body, status, code):
    start("quick", run_id="r")
    answer = api(method, path, body)
    assert (answer[0], answer[1]["error"]) == (status, code) and answer[1]["detail"]
    assert [run.status for run in Run.objects.all()] == ["pending"]
    assert not BufferedSignal.objects.exists() and not Webhook.objects.exists()


def by_key(request):
    return User.objects.filter(username=request.headers.get("X-Key")).first()


def test_an_api_key_needs_no_csrf_token_but_still_the_permission(db, settings, staff):
    settings.DURABLE = {"AUTHENTICATE": f"{__name__}.by_key"}
    staff("robot", "send_signal"), staff("idle"), staff("fired", "send_signal", is_active=False)
    client = Client(enforce_csrf_checks=True)
    keys = ["robot", "idle", "fired", "unknown"]
    assert [client.post("/durable/signals/t", headers={"X-Key": key}).status_code for key in keys] == [
        202,
        403,
        401,
        401,
    ]


@pytest.mark.parametrize("durable_setting", [{}, {"AUTHENTICATE": lambda request: request.user}])
def test_a_session_always_needs_a_csrf_token(admin_user, settings, durable_setting):
    settings.DURABLE = durable_setting
    settings.MIDDLEWARE = [each for each in settings.MIDDLEWARE if "csrf" not in each]
    client = Client(enforce_csrf_checks=True)
    client.force_login(admin_user)
    assert client.post("/durable/signals/t").json()["error"] == "csrf_failed"
