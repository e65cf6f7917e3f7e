"""Live addresses: who may read them, and what they send, under WSGI and under ASGI."""

import asyncio
import json
import threading
import time
from contextlib import asynccontextmanager

import pytest
from asgiref.sync import async_to_sync
from django.core import signing
from django.core.handlers.asgi import ASGIHandler
from django.db import OperationalError, connection
from django.template import engines

from django_durable import (
    ConfigError,
    bounds,
    cancel,
    current_step,
    forget,
    get_run,
    read_stream,
    retry,
    rewind,
    signal,
    start,
    step,
    tick,
    workflow,
)
from django_durable.features.streams import poller
from django_durable.features.streams import store as stream_store
from django_durable.features.streams import views as stream_views
from tests.app.models import Mark
from tests.helpers.processes import PATIENCE, eventually, in_thread
from tests.helpers.shorthand import job

pytestmark = pytest.mark.django_db
committing = pytest.mark.django_db(transaction=True)


def say(*chunks):
    for chunk in chunks:
        current_step().emit(chunk)


def talk(ctx, secret=None):
    ctx.set_event("private", secret)
    ctx.step(say, "a\n\nevent: end\ndata: {}", "b")
    ctx.wait_for_signal("go")
    ctx.step(say, "c")
    return secret


def parse(body):
    blocks = [
        dict(line.split(": ", 1) for line in each.split("\n")) for each in body.decode().split("\n\n") if each[1:]
    ]
    return [{**each, "data": json.loads(each["data"])} for each in blocks if "event" in each]


def gist(events):
    return [each["data"]["data"] if each["event"] == "chunk" else each["data"]["status"] for each in events]


def fetch(client, url, last=None):
    response = client.get(url, headers={"Last-Event-ID": last} if last else {})
    assert (response.status_code, response["Content-Type"]) == (200, "text/event-stream")
    return parse(response.getvalue())


def test_a_response_under_wsgi_ends_at_once_and_the_next_resumes(durable, client):
    run = job(talk, "hunter2")
    durable.drain()
    first = fetch(client, run.live_url)
    assert gist(first) == ["suspended", "a\n\nevent: end\ndata: {}", "b"]
    assert [each["data"] for each in first[1:]] == [each._asdict() for each in read_stream(run.pk)]
    assert gist(fetch(client, run.live_url, first[1]["id"])) == ["suspended", "b"]
    assert gist(fetch(client, f"{run.live_url}?after={first[1]['id']}", first[2]["id"])) == ["suspended"]
    signal("go"), durable.drain()
    rest = fetch(client, f"{run.live_url}?after={first[2]['id']}")
    assert [each["event"] for each in rest] == ["chunk", "status", "end"]
    assert "hunter2" not in str(first + rest)
    assert client.get(run.live_url, headers={"Last-Event-ID": rest[-1]["id"]}).status_code == 204
    assert gist(fetch(client, run.live_url, rest[0]["id"])) == ["completed", "completed"]


def test_a_failure_is_told_without_its_error_and_a_retry_is_heard_after_the_end(durable, client):
    run = job(lambda ctx: ctx.step(lambda: say("x") or Mark.objects.get().key))
    durable.drain()
    events = fetch(client, run.live_url)
    assert [each["data"] for each in events[1:]] == [{"status": "failed", "progress": None}, {"status": "failed"}]
    Mark.objects.create(key="mended"), retry(run.pk), durable.drain()
    assert gist(fetch(client, run.live_url, events[-1]["id"])) == [None, "x", "completed", "completed"]


def test_a_long_stream_comes_in_pages_with_nothing_lost(durable, client, monkeypatch):
    monkeypatch.setattr(stream_store, "_PAGE_BYTES", 1)
    run = job(lambda ctx: [ctx.step(say, n, -n) for n in range(20)])
    durable.drain()
    events = fetch(client, run.live_url)
    assert events[-1]["event"] == "chunk"
    while events[-1]["event"] != "end":
        events += fetch(client, run.live_url, events[-1]["id"])
    assert gist(events) == [*(each for n in range(20) for each in (n, -n)), "completed", "completed"]


def test_a_forged_expired_or_outdated_address_gets_one_and_the_same_refusal(durable, client):
    talker, subject = workflow(talk), Mark.objects.create(key="k")
    expired = start(talker, run_id="kept").live_url
    durable.advance("59m")
    assert client.get(expired).status_code == 200
    durable.advance("1m")
    reused, gone = (start(talker, run_id=name, subject=subject).live_url for name in ("reused", "gone"))
    forget(subject), start(talker, run_id="reused"), durable.drain()
    prefix, _, token = get_run("kept").live_url.rpartition("/")
    contents = signing.Signer(salt="django_durable.live").unsign_object(token)
    assert get_run("kept").generation not in str(contents)
    forged = [token[:-1], token.split(":")[0], signing.Signer().sign_object(contents), "", "%00:%ff", "kept"]
    answers = [client.get(url) for url in (expired, reused, gone, *(f"{prefix}/{each}" for each in forged))]
    assert {(each.status_code, each.content) for each in answers} == {(404, answers[0].content)}
    assert client.get(get_run("reused").live_url).status_code == 200


def test_an_address_outlasts_continue_as_new_and_a_rewind(durable, client):
    run = job(lambda ctx, n: [ctx.step(say, n), n or ctx.continue_as_new(1)], 0)
    url = run.live_url
    durable.drain()
    rewind(run.pk, 1)
    assert gist(fetch(client, url)) == gist(fetch(client, get_run(run.pk).live_url)) == ["pending", 0, 1, None]


@pytest.mark.parametrize("after", ["-1", "x", "9" * 19, "١"])
def test_a_bad_place_or_method_is_refused(durable, client, after):
    url = job(talk).live_url
    assert (client.get(url, {"after": after}).status_code, client.post(url).status_code) == (400, 405)


def test_a_sites_middleware_neither_blocks_nor_buffers_it(durable, client, settings, monkeypatch):
    extra = ["django.contrib.auth.middleware.LoginRequiredMiddleware", "django.middleware.gzip.GZipMiddleware"]
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, *extra]
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    response = client.get(job(talk).live_url, headers={"Accept-Encoding": "gzip"})
    assert gist(parse(response.getvalue())) == ["pending"]
    assert "no-store" in response["Cache-Control"]


def test_the_async_client_sees_into_a_tests_transaction(durable, async_client):
    async def read(url):
        return [part async for part in await async_client.get(url)]

    assert gist(parse(b"".join(async_to_sync(read)(job(talk).live_url)))) == ["pending"]


def test_the_tag_shows_progress_and_says_what_it_lacks(durable, client, settings):
    page = engines["django"].from_string("{% load durable %}{% durable_live run %}")
    run = job(lambda ctx: ctx.map("awaits_turn", [1, 2]))
    signal("turn:1"), durable.drain()
    assert "1 / 2" in page.render({"run": run})
    assert page.render({"run": run, "csp_nonce": "n"}).count('nonce="n"') == 2
    assert fetch(client, run.live_url)[0]["data"] == {"status": "suspended", "progress": [1, 2]}
    with pytest.raises(ConfigError, match="needs a run"):
        page.render({})
    settings.ROOT_URLCONF = "django.contrib.auth.urls"
    with pytest.raises(ConfigError, match="needs our routes"):
        page.render({"run": run})


def test_the_admin_shows_what_stands_of_the_stream_as_text(durable, admin_client):
    @step(retries=1)
    def answer():
        say(f"<b>try {current_step().attempt}", {"k": "é"})
        assert current_step().attempt == 2

    run = job(lambda ctx: [ctx.step(say, "oldest"), ctx.step(say, "x" * 70_000), ctx.step(answer)])
    address = f"/admin/django_durable/run/{run.pk}/change/"
    assert "refresh.js" in admin_client.get(address).text
    durable.advance("1m")
    text = admin_client.get(address).text
    assert "&lt;b&gt;try 2{&quot;k&quot;: &quot;é&quot;}" in text and "Only its end" in text
    stream = text.partition('id="stream"')[2]
    assert stream and [each for each in ("try 1", "oldest", "refresh.js") if each in stream] == []


class Call:
    """One request to Django's own ASGI handler."""

    def __init__(self, url):
        self.status, self.body = None, b""
        self.reads = asyncio.Event()
        self.reads.set()
        self.inbox = asyncio.Queue()
        self.inbox.put_nowait({"type": "http.request"})
        scope = {"type": "http", "method": "GET", "path": url, "headers": [(b"host", b"testserver")]}
        self.task = asyncio.create_task(ASGIHandler()(scope, self.inbox.get, self._send))

    async def _send(self, message):
        self.status = message.get("status", self.status)
        self.body += message.get("body", b"")
        await self.reads.wait()

    @property
    def gist(self):
        return gist(parse(self.body))


@asynccontextmanager
async def calling(*urls):
    calls = [Call(url) for url in urls]
    try:
        await until(lambda: all(each.body for each in calls))
        yield calls
    finally:
        for each in calls:
            each.inbox.put_nowait({"type": "http.disconnect"})
        await asyncio.gather(*(each.task for each in calls))


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.01)


async def elsewhere(fn):
    return await asyncio.wrap_future(in_thread(fn))


@pytest.fixture
def quiet_poller(monkeypatch):
    monkeypatch.setattr(poller, "_IDLE_SECONDS", 0.1)
    yield
    eventually(lambda: "durable-poller" not in [each.name for each in threading.enumerate()])
    assert poller.shared().open == 0


@committing
def test_readers_under_asgi_share_one_thread_and_a_slow_one_holds_up_nobody(quiet_poller):
    run = job(talk)
    tick()

    async def watch():
        before = threading.active_count()
        async with calling(*[run.live_url] * 30) as (slow, *others):
            await until(lambda: threading.active_count() <= before + 1)
            slow.reads.clear()
            await elsewhere(lambda: (signal("go"), tick()))
            await until(lambda: all(each.task.done() for each in others))
            slow.reads.set()
            await slow.task
        return [[each for each in call.gist if each not in ("pending", "running")] for call in (slow, *others)]

    assert asyncio.run(watch()) == [["suspended", "a\n\nevent: end\ndata: {}", "b", "c", "completed", "completed"]] * 30


@committing
def test_an_open_response_is_kept_alive_and_ends_when_its_address_expires_or_its_run_goes(quiet_poller, monkeypatch):
    monkeypatch.setattr(stream_views, "_KEEP_ALIVE", 0.02)
    subject, talker = Mark.objects.create(key="k"), workflow(talk)
    urls = start(talker, subject=subject).live_url, start(talker).live_url

    async def watch():
        async with calling(*urls) as (forgotten, expiring):
            await until(lambda: b"\n:\n\n" in expiring.body)
            await elsewhere(lambda: forget(subject))
            await until(forgotten.task.done)
            async with calling(urls[0]) as (refused,):
                assert (refused.status, expiring.task.done()) == (404, False)
            later = time.time() + 3600
            monkeypatch.setattr(time, "time", lambda: later)
            await until(expiring.task.done)
        assert forgotten.gist == expiring.gist == ["pending"]

    asyncio.run(watch())


@committing
def test_readers_outlast_a_database_fault_and_newcomers_are_told_to_come_back(quiet_poller, monkeypatch):
    def fail(run_ids):
        raise OperationalError("down")

    monkeypatch.setattr(poller, "_RETRY_SECONDS", 0.02)
    run = job(talk)

    async def watch():
        async with calling(run.live_url) as (reader,):
            for change in ((stream_store, "states", fail), (bounds, "LIVE_READERS", 1)):
                with monkeypatch.context() as patch:
                    patch.setattr(*change)
                    async with calling(run.live_url) as (newcomer,):
                        assert newcomer.status == 503
            await elsewhere(lambda: cancel(run.pk))
            await until(reader.task.done)
        assert reader.gist == ["pending", "cancelled", "cancelled"]

    asyncio.run(watch())


def test_a_step_on_a_cluster_emits_beside_one_in_a_worker(worker, spawn, gate):
    worker(), spawn("qcluster")
    run = start("narrated_remotely", gate.path)
    eventually(lambda: {each.data for each in read_stream(run.pk)} == {"from afar", "from here"})
    gate.open()
    assert run.wait("45s").status == "completed"
    assert len(read_stream(run.pk)) == 2
