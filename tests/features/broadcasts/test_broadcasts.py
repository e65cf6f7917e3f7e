"""One event for many runs."""

import asyncio
import io
import json

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_durable import (
    ConfigError,
    PayloadError,
    SignalTimeoutError,
    abroadcast,
    broadcast,
    cancel,
    forget,
    get_run,
    retry,
    rewind,
    signal,
    start,
    workflow,
)
from django_durable.features.broadcasts import store as broadcast_store
from django_durable.features.monitoring import code_check
from django_durable.models import Broadcast, BufferedSignal, Run, Subscriber
from django_durable.signals import routing
from tests.app.models import Mark
from tests.helpers.outages import without_a_worker
from tests.helpers.shorthand import job


@pytest.fixture
def reader():
    @workflow
    def reader(ctx, topic: str = "news"):
        news = ctx.subscribe(topic)
        return list(iter(news.wait, "stop"))

    return reader


def command(*arguments):
    out = io.StringIO()
    call_command("durable", *arguments, stdout=out)
    return out.getvalue()


def test_every_subscriber_hears_each_message_once_and_in_order_and_a_later_one_does_not(durable, reader):
    early = [start(reader) for _ in range(2)]
    durable.drain()
    broadcast("news", 1), broadcast("other", 0), signal("news", 0)
    # It subscribes before any worker has routed that message.
    late = start(reader)
    durable.drain()
    broadcast("news", 2), async_to_sync(abroadcast)("news", "stop")
    assert [run.wait().result for run in (*early, late)] == [[1, 2], [1, 2], [2]]
    assert [each.token for each in BufferedSignal.objects.all()] == ["news"]


def test_messages_are_kept_for_a_subscriber_that_is_not_waiting_yet(durable):
    def slow(ctx):
        news = ctx.subscribe("news")
        ctx.sleep("1d")
        return news.wait(timeout=0), ctx.subscribe("news").wait(timeout=0, schema=float)

    run = job(slow)
    durable.drain()
    broadcast("news", 1), broadcast("news", 2)
    durable.advance("1d")
    assert run.wait().result == [1, 2.0]


def test_a_repeated_key_sends_nothing_before_or_after_routing(durable, reader):
    run = start(reader)
    durable.drain()
    assert [broadcast("news", n, idempotency_key="k") for n in (1, 2)] == [True, False]
    durable.drain()
    assert not broadcast("news", 3, idempotency_key="k")
    assert broadcast("other", idempotency_key="k")
    broadcast("news", "stop")
    assert run.wait().result == [1]


def test_the_sender_makes_one_statement_and_the_router_works_in_batches(durable, reader, monkeypatch):
    monkeypatch.setattr(broadcast_store, "_COPIES", 2), monkeypatch.setattr(broadcast_store, "_MESSAGES", 2)
    runs = [start(reader) for _ in range(5)]
    durable.drain()
    with CaptureQueriesContext(connection) as seen:
        broadcast("news", 1)
    assert (len(seen), BufferedSignal.objects.count()) == (1, 1)
    broadcast("news", 2), broadcast("news", "stop")
    routing.route(), routing.route()
    assert 0 < BufferedSignal.objects.exclude(run=None).count() <= 3
    routing.route_all()
    assert BufferedSignal.objects.filter(routed=True).count() == BufferedSignal.objects.count() == 15
    assert [run.wait().result for run in runs] == [[1, 2]] * 5


def test_more_topics_than_one_round_takes_are_all_routed(durable, reader, monkeypatch):
    monkeypatch.setattr(broadcast_store, "_WORK", 1)
    runs = [start(reader, f"{'long' * 63}{n}") for n in range(3)]
    durable.drain()
    for n, run in enumerate(runs):
        broadcast(run.input, n), broadcast(run.input, "stop")
    assert [run.wait().result for run in runs] == [[0], [1], [2]]


def either(ctx):
    return ctx.wait_for_any({"news": ctx.subscribe("news"), "signal": "t"}, timeout="1h")[0]


def racing(ctx):
    news = ctx.subscribe("news")
    return ctx.race({"news": news.wait, "signal": lambda: ctx.wait_for_signal("t", timeout="1h")})[0]


async def awaiting(ctx):
    news = await ctx.subscribe("news")
    async with asyncio.timeout(3600):
        return (await ctx.wait_for_any({"news": news, "signal": "t"}))[0]


@pytest.mark.parametrize("fn", [either, racing, awaiting])
@pytest.mark.parametrize("first", ["news", "signal"])
def test_the_earlier_of_a_broadcast_and_a_signal_wins(durable, fn, first):
    run = job(fn)
    durable.drain()
    for send in sorted([(first != "news", broadcast, "news"), (first != "signal", signal, "t")]):
        send[1](send[2])
    assert run.wait().result == first


@pytest.mark.parametrize("fn", [either, racing, awaiting])
@pytest.mark.parametrize(("sent_after", "status"), [("59m", "completed"), ("61m", "failed")])
def test_a_broadcast_beats_a_deadline_that_it_came_before_although_no_worker_was_up(durable, fn, sent_after, status):
    run = job(fn)
    durable.drain()
    without_a_worker(durable, sent_after)
    broadcast("news")
    without_a_worker(durable, "1d")
    assert run.wait().status == status


def test_a_subscription_and_its_unread_messages_survive_continue_as_new(durable):
    def one_each(ctx, heard: list):
        message = ctx.subscribe("news").wait()
        return heard if message == "stop" else ctx.continue_as_new([*heard, message])

    run = job(one_each, [])
    durable.drain()
    for each in (1, 2, 3, "stop"):
        broadcast("news", each)
    assert run.wait().result == [1, 2, 3]


def test_an_ended_run_gets_no_copies_and_catches_up_if_it_is_retried(durable):
    def impatient(ctx):
        news = ctx.subscribe("news")
        return news.wait(timeout="1h"), news.wait()

    run = job(impatient)
    durable.advance("1h")
    assert SignalTimeoutError.__name__ in get_run(run.id).error
    broadcast("news", 1)
    durable.drain()
    assert not BufferedSignal.objects.exists()
    assert retry(run.id)
    durable.drain()
    broadcast("news", 2)
    assert run.wait().result == [1, 2]


@pytest.mark.parametrize(("to", "redeliver", "heard"), [(1, True, [1, 2]), (3, True, [1, 2]), (2, False, [2])])
def test_a_rewind_offers_messages_again_to_that_run_alone(durable, reader, to, redeliver, heard):
    run, other = start(reader), start(reader)
    durable.drain()
    broadcast("news", 1)
    durable.drain()
    rewind(run.id, to, redeliver=redeliver)
    broadcast("news", 2), broadcast("news", "stop")
    assert (run.wait().result, other.wait().result) == (heard, [1, 2])


def test_forgetting_or_restarting_a_run_ends_its_subscription(durable, reader):
    subject = Mark.objects.create()
    start(reader, subject=subject), start(reader, run_id="r")
    durable.drain()
    broadcast("news", "old")
    routing.route_all()
    forget(subject), cancel("r")
    run = start(reader, run_id="r", restart=True)
    assert not (Subscriber.objects.exists() or BufferedSignal.objects.exists())
    durable.drain()
    broadcast("news", "stop")
    assert run.wait().result == []


def test_pruning_deletes_old_broadcasts_but_none_that_is_still_owed(durable, reader):
    run = start(reader)
    durable.drain()
    broadcast("news", 1)
    durable.drain()
    broadcast("news", 2)
    routing.route()
    broadcast("news", "stop")
    without_a_worker(durable, "2d")
    assert json.loads(command("prune", "--older-than", "1d", "--signals", "--json"))["broadcasts"] == 1
    assert [each.payload for each in Broadcast.objects.all()] == [2]
    assert run.wait().result == [1, 2]


def test_check_replays_a_subscriber_and_writes_nothing(durable, reader):
    start(reader)
    durable.drain()
    start(reader), broadcast("news", 1)
    assert [problem for _, problem in code_check.check()] == [None, None]
    assert (Subscriber.objects.count(), Broadcast.objects.count()) == (1, 0)


def test_bad_arguments_are_refused(durable, reader):
    for topic in ("", 7, "x" * 256):
        with pytest.raises(ConfigError, match="topic"):
            broadcast(topic)
    with pytest.raises(PayloadError):
        broadcast("news", object())
    assert "The topic is empty" in start(reader, " ").wait().error


def test_the_command_broadcasts_and_says_what_a_run_waits_for(durable, reader):
    run = start(reader)
    durable.drain()
    assert "Waits for a broadcast on “news”" in command("list")
    assert "Sent to" in command("broadcast", "news", '"stop"', "--idempotency-key", "k")
    assert "Nothing was sent" in command("broadcast", "news", "--idempotency-key", "k")
    assert run.wait().result == []


def test_the_admin_lists_and_sends_broadcasts_for_those_who_may(durable, reader, client, staff):
    topic, lists = "<b>a/b_c</b>", "/admin/django_durable/"
    run = start(reader, topic)
    durable.drain()
    client.force_login(staff("sender", "view_subscriber", "view_broadcast", "view_run", "send_signal"))
    page = client.get(f"{lists}subscriber/?q={run.id}").text
    url = page.partition('">Broadcast to this topic')[0].rpartition('"')[2]
    assert "every run that has subscribed" in client.get(url).text
    assert client.post(url, {"payload": "{"}).status_code == 200
    for _ in range(2):
        assert client.post(url, {"payload": '"<i>"', "key": "once"}).status_code == 302
    durable.drain()
    sent = Broadcast.objects.get()
    for path in ("subscriber/", "broadcast/", f"broadcast/{sent.pk}/change/", f"run/{run.pk}/change/"):
        page = client.get(lists + path).text
        assert "&lt;b&gt;a/b_c" in page
        assert topic not in page
    client.force_login(staff("viewer", "view_subscriber"))
    assert "Broadcast to" not in client.get(f"{lists}subscriber/").text
    assert client.post(url, {"payload": "1"}).status_code == 403
    assert Run.objects.get().checkpoints.get(position=2).result == "<i>"
