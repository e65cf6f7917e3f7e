"""`webhook_endpoint`: one URL for all that a provider posts."""

import asyncio
import gzip
import json
import threading
import types
from contextlib import suppress
from decimal import Decimal
from io import StringIO

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import DatabaseError, connection, connections
from django.test import AsyncClient, RequestFactory
from django.urls import path

from django_durable import Callback, ConfigError, asignal, signal, webhook_endpoint
from django_durable.features.webhooks.models import Delivery
from django_durable.verifiers import GitHub
from tests.app.models import Mark
from tests.helpers.processes import PATIENCE, eventually, in_thread
from tests.helpers.providers import JSON, NEW, buffered, github_headers, post
from tests.helpers.shorthand import job, marks


@pytest.fixture
def mount(settings):
    """Serve a function as an endpoint."""
    settings.DURABLE = {"WEBHOOK_VERIFIERS": {"github": GitHub(NEW), "own": lambda request: True}}
    patterns = []

    def add(fn, at="hook/", verifier="github", **options):
        patterns.append(path(at, webhook_endpoint(verifier=verifier, **options)(fn)))
        urls = types.ModuleType("urls")
        urls.urlpatterns = patterns
        settings.ROOT_URLCONF = urls

    return add


def deliver(id="d1", body=b"1", url="/hook/", content_type=JSON, **headers):
    return post(url, body, content_type, **{**github_headers(body, id), **headers})


def forwards(request, event, **place):
    signal("t", event)


def notes(request, event):
    Mark.objects.create(key=event), signal("t", event)
    if request.headers.get("Fail"):
        raise ConfigError("a mistake of the site's own")


async def notes_async(request, event):
    await Mark.objects.acreate(key=event)
    await asyncio.create_task(asignal("t", event))
    if request.headers.get("Fail"):
        raise ConfigError("a mistake of the site's own")


def deliver_over_asgi(id="d1", body=b"1", **headers):
    client = AsyncClient(enforce_csrf_checks=True)
    return async_to_sync(client.post)("/hook/", body, JSON, headers={**github_headers(body, id), **headers})


@pytest.mark.parametrize("atomic_requests", [False, True])
@pytest.mark.parametrize("send", [deliver, deliver_over_asgi])
@pytest.mark.parametrize("fn", [notes, notes_async])
def test_the_function_runs_once_for_each_id_and_a_failure_leaves_nothing(
    transactional_db, mount, settings, monkeypatch, fn, send, atomic_requests
):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", atomic_requests)
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.contrib.auth.middleware.LoginRequiredMiddleware"]
    mount(fn)
    with pytest.raises(ConfigError, match="site's own"):
        send("m1", Fail="yes")
    assert (marks(), buffered(), Delivery.objects.count()) == ([], [], 0)
    answers = [send(id, body) for id, body in [("m1", b"1"), ("m2", b"2"), ("m1", b"1"), ("m3", b"3")]]
    assert [each.status_code for each in answers] == [202, 202, 200, 202]
    assert [each.json()["duplicate"] for each in answers] == [False, False, True, False]
    assert (marks(), buffered()) == (["1", "2", "3"], [1, 2, 3])


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
def test_atomic_requests_holds_on_a_database_that_is_not_ours(mount, monkeypatch):
    monkeypatch.setitem(connections["other"].settings_dict, "ATOMIC_REQUESTS", True)
    mount(lambda request, event: (Mark.objects.using("other").create(key=event), 1 / event))
    with pytest.raises(ZeroDivisionError):
        deliver(body=b"0")
    assert deliver().status_code == 202
    assert [each.key for each in Mark.objects.using("other")] == ["1"]


def test_a_delivery_that_was_rolled_back_is_never_acknowledged(transactional_db, mount):
    def hides_an_error(request, event):
        with suppress(DatabaseError):
            Mark.objects.create(key=None)

    mount(hides_an_error)
    with pytest.raises(DatabaseError):
        deliver()
    assert not Delivery.objects.exists()


@pytest.mark.parametrize("first_raises", [False, True])
def test_a_second_copy_waits_for_the_first_and_runs_only_if_that_raises(transactional_db, mount, first_raises):
    inside, go_on, at_the_lock, calls = threading.Event(), threading.Event(), threading.Event(), []

    def handles(request, event):
        calls.append(copy := request.headers["Copy"])
        signal("t", copy)
        if copy == "first":
            inside.set(), go_on.wait(PATIENCE)
            if first_raises:
                raise RuntimeError

    def send(copy):
        def watch(execute, sql, *rest):
            if copy == "second" and sql.startswith(("BEGIN", "DELETE")):
                at_the_lock.set()
            return execute(sql, *rest)

        # Not through the client, which would raise one thread's error in the other too.
        request = RequestFactory().post("/hook/", b"1", JSON, headers={**github_headers(b"1", "d1"), "Copy": copy})
        with connection.execute_wrapper(watch):
            return view(request).status_code

    def second_waits():
        if connection.vendor == "sqlite":
            return at_the_lock.is_set()
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
            )
            return cursor.fetchone()

    view = webhook_endpoint(verifier="github")(handles)
    first = in_thread(send, "first")
    assert inside.wait(PATIENCE)
    second = in_thread(send, "second")
    eventually(second_waits)
    assert calls == ["first"] and not second.done()
    go_on.set()
    if first_raises:
        assert isinstance(first.exception(PATIENCE), RuntimeError)
        assert (second.result(PATIENCE), calls, buffered()) == (202, ["first", "second"], ["second"])
    else:
        assert (first.result(PATIENCE), second.result(PATIENCE), calls, buffered()) == (202, 200, ["first"], ["first"])
    # GitHub's id and the body that it signed are both remembered.
    assert (send("third"), Delivery.objects.count()) == (200, 2)


def test_a_request_that_is_refused_gets_a_reason_and_stores_nothing(db, mount, client):
    mount(forwards)
    answers = {
        "not signed": (401, post("/hook/")),
        "not match": (401, deliver(**github_headers(b"2", "d1"))),
        "no delivery id": (400, deliver(**{"X-GitHub-Delivery": ""})),
        "not valid JSON": (400, deliver(body=b'{"a": 1,}')),
        "infinity": (400, deliver(body=b"1e999")),
        "The body is over": (413, deliver(body=b" " * (2 * 2**20 + 1))),
        "over 2 MiB": (413, deliver(body=gzip.compress(b" " * 2**24), **{"Content-Encoding": "gzip"})),
        "Use POST": (405, client.get("/hook/")),
    }
    for reason, (status, response) in answers.items():
        assert response.status_code == status and reason in response.json()["detail"]
    assert (buffered(), Delivery.objects.count()) == ([], 0)


def test_ids_are_kept_for_each_endpoint(db, mount):
    def made(token):
        return lambda request, event: signal(token, event)

    mount(forwards, "shops/<int:shop>/"), mount(notes, "a/"), mount(notes, "a/alias/")
    mount(made("b"), "b/"), mount(made("c"), "c/")
    urls = ["/shops/1/", "/shops/2/", "/a/", "/b/", "/c/"]
    assert [deliver(url=url).status_code for url in urls] == [202] * 5
    assert {deliver(url=url).status_code for url in [*urls, "/a/alias/", "/b/?x=1", "/shops/01/"]} == {200}


@pytest.mark.parametrize("verifier", ["own", "github"])
def test_delivery_id_names_the_delivery(db, mount, verifier):
    mount(forwards, verifier=verifier, delivery_id=lambda request, event: event["n"])
    good = [{"n": 0}, {"n": "x" * 5000}, {"n": "\0\ud800"}]
    bad = [{}, [], None, {"n": None}, {"n": " "}, {"n": True}, {"n": {}}]
    codes = [deliver(body=json.dumps(each).encode()).status_code for each in good + good + bad]
    assert (codes, buffered()) == ([202] * 3 + [200] * 3 + [400] * 7, good)


@pytest.mark.parametrize(
    "options", [{"verifier": "own"}, {"verifier": "nope"}, {"verifier": None}, {"delivery_id": "id"}, {"raw": "yes"}]
)
def test_a_bad_endpoint_is_refused_where_it_is_defined(mount, options):
    with pytest.raises(ConfigError):
        mount(forwards, **options)


def test_a_function_whose_body_would_never_run_is_refused(mount):
    with pytest.raises(ConfigError, match="yield"):
        mount(lambda request, event: (yield))


def test_a_raw_event_reaches_a_workflow_as_a_callback(durable, mount):
    mount(forwards, raw=True)
    run = job(lambda ctx, _: ctx.wait_for_signal("t") == Callback(b"%PDF\xff\0", "application/pdf", {"n": "1"}))
    assert deliver(body=b"%PDF\xff\0", url="/hook/?n=1", content_type="application/pdf").status_code == 202
    assert run.wait().result is True


def test_an_event_that_is_passed_on_keeps_its_digits(durable, mount):
    mount(forwards)
    run = job(lambda ctx, _: str(ctx.wait_for_signal("t", schema=dict[str, Decimal])["a"]))
    deliver(body=b'{"a": 1.123456789012345678}')
    assert run.wait().result == "1.123456789012345678"


def test_prune_forgets_old_ids(durable, mount):
    mount(forwards)
    deliver("old"), durable.advance("31d"), deliver("recent")
    call_command("durable", "prune", "--older-than", "30d", stdout=(said := StringIO()))
    assert "2 delivery ids" in said.getvalue()
    assert (deliver("old").status_code, deliver("recent").status_code) == (202, 200)
