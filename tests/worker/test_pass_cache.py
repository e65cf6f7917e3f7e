"""A worker keeps the pass of a long run in memory while it waits. Nothing but the time shows that it does."""

import asyncio
from collections import Counter
from functools import partial

import pytest
from django.db import connection

from django_durable import SignalTimeoutError, cancel, get_run, retry, rewind, signal, start, tick, workflow
from django_durable.engine import pass_cache
from django_durable.features.repairs.retries import wake_now
from django_durable.models import Run
from django_durable.worker import pass_cache as worker_pass_cache
from tests.helpers.processes import eventually
from tests.worker.helpers import running

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def every_history_is_long(monkeypatch):
    monkeypatch.setattr(pass_cache, "MIN_CHECKPOINTS", 1)


@pytest.fixture
def passes():
    """How many began and how many ended, of a workflow `listen` that collects signals until one says "end"."""
    seen = Counter()

    @workflow
    def listen(ctx, timeout=None):
        seen["began"] += 1
        try:
            ctx.compensate(seen.update, ["undone"])
            heard = []
            while (payload := ctx.wait_for_signal(ctx.run_id, timeout=timeout)) != "end":
                heard.append(ctx.step(str.upper, payload))
            return heard
        except SignalTimeoutError:
            return "timed out"
        finally:
            seen["ended"] += 1

    return seen


def lingers(worker, run):
    eventually(lambda: run.id in worker._passes._cache._cache and get_run(run.id).due_at is None)


def say(worker, run, *words, **options):
    for word in words:
        lingers(worker, run)
        signal(run.id, word, **options)


def test_signals_need_no_replay_whether_delivered_or_buffered(passes):
    with running(2) as worker:
        run = start("listen")
        say(worker, run, "a", "b")
        lingers(worker, run)
        assert (get_run(run.id).status, len(worker._passes), worker._pool._held("default")) == ("suspended", 0, 0)
        for word in "c", "d", "end":
            signal(run.id, word, idempotency_key=word)
        assert run.wait("45s").result == list("ABCD")
    assert passes["began"] <= 2


def test_a_kept_pass_times_out(passes):
    with running(2):
        assert start("listen", "300ms").wait("45s").result == "timed out"
    assert passes == {"began": 1, "ended": 1}


@pytest.mark.parametrize("change", ["another worker", "rewind", "restart"])
def test_a_run_that_has_changed_meanwhile_goes_on_as_a_replay_would(passes, change, monkeypatch):
    with running(2) as worker:
        run = start("listen")
        say(worker, run, "a", "b")
        lingers(worker, run)
        with monkeypatch.context() as held:
            looks = []
            held.setattr(worker._passes, "room", lambda: looks.append(1) or 0)
            eventually(lambda: looks)
            if change == "another worker":
                signal(run.id, "c"), tick()
            elif change == "rewind":
                rewind(run.id, to=3, redeliver=False)
            else:
                # To the same position, by another way.
                cancel(run.id, compensate=False), start("listen", run_id=run.id, restart=True)
                signal(run.id, "x"), signal(run.id, "y"), tick()
            signal(run.id, "z"), signal(run.id, "end")
        expected = {"another worker": "ABCZ", "rewind": "AZ", "restart": "XYZ"}[change]
        assert run.wait("45s").result == list(expected)
    assert passes["began"] == passes["ended"]


def test_a_kept_pass_does_not_take_the_answer_to_another_version_s_wait(passes):
    with running(2) as worker:
        lingers(worker, run := start("listen"))
        run.checkpoints.filter(status="waiting").update(name="another wait")
        signal(run.id, "end")
        eventually(lambda: get_run(run.id).status in ("blocked", "completed"))
    assert get_run(run.id).status == "blocked"


def test_a_cancel_is_compensated_once(passes):
    with running(2) as worker:
        lingers(worker, run := start("listen"))
        cancel(run.id, compensate=True)
        assert run.wait("45s").status == "cancelled"
    assert passes == {"began": 2, "ended": 2, "undone": 1}


@pytest.mark.parametrize(
    ("bound", "value", "kept"), [("_BYTES", 140_000, 2), ("_BYTES", 200_000, 3), ("_SECONDS", 0.05, 0)]
)
def test_passes_are_let_go_past_each_bound_and_at_a_stop(passes, monkeypatch, bound, value, kept):
    monkeypatch.setattr(worker_pass_cache, bound, value)
    runs = [start("listen") for _ in range(5)]
    with running(2):
        eventually(lambda: passes["began"] == 5 and passes["ended"] == 5 - kept)
        eventually(lambda: Run.objects.filter(status="suspended").count() == 5)
    assert passes["ended"] == 5
    for run in runs:
        signal(run.id, "end")
    tick()
    assert [get_run(run.id).result for run in runs] == [[]] * 5


@pytest.fixture(params=["sync", "async"])
def branches(request):
    """The passes that began, of a workflow `branches`. It returns the signals on "a" to "c" as they came."""
    began = []

    def gather(ctx):
        began.append(1)
        heard = []
        ctx.parallel([partial(lambda token: heard.append(ctx.wait_for_signal(token)), token) for token in "abc"])
        return heard

    async def gather_async(ctx):
        began.append(1)
        heard = []

        async def listen(token):
            heard.append(await ctx.wait_for_signal(token))

        await asyncio.gather(*map(listen, "abc"))
        return heard

    workflow(name="branches")(gather if request.param == "sync" else gather_async)
    return began


def test_a_pass_with_branches_is_kept(branches):
    with running(2) as worker:
        run = start("branches")
        for count, token in enumerate("cab"):
            eventually(lambda count=count: run.checkpoints.filter(status="completed").count() == count)
            lingers(worker, run)
            signal(token, token.upper())
        assert run.wait("45s").result == list("CAB")
    assert len(branches) == 1


def test_a_pass_with_branches_is_dropped_if_another_worker_has_taken_a_signal(branches, monkeypatch):
    """That adds no checkpoint, so the history is as long as the kept pass knows it."""
    with running(2) as worker:
        lingers(worker, run := start("branches"))
        with monkeypatch.context() as held:
            looks = []
            held.setattr(worker._passes, "room", lambda: looks.append(1) or 0)
            eventually(lambda: looks)
            signal("b", "B"), eventually(tick)
            signal("c", "C"), signal("a", "A")
        assert run.wait("45s").result == list("BCA")
    assert len(branches) == 3


def test_a_kept_pass_with_branches_sees_that_its_sleep_was_ended():
    @workflow
    def racer(ctx):
        return ctx.race({"signal": partial(ctx.wait_for_signal, "x"), "timer": partial(ctx.sleep, "1h")})[0]

    with running(2) as worker:
        run = start(racer)
        eventually(lambda: run.id in worker._passes._cache._cache)
        assert wake_now(run.id, run.checkpoints.get(status="sleeping").position)
        assert run.wait("45s").result == "timer"


def test_a_kept_pass_with_branches_sees_that_its_replaced_wait_was_retried(branches):
    with running(2) as worker:
        lingers(worker, run := start("branches"))
        other = start(workflow(name="other")(lambda ctx: ctx.wait_for_signal("a")))
        eventually(lambda: run.checkpoints.replaced().exists())
        cancel(other.id), retry(run.id)
        eventually(lambda: len(branches) == 2)
        lingers(worker, run)
        for token in "abc":
            signal(token, token)
        assert run.wait("45s").result == list("abc")


def test_a_pass_that_has_set_something_on_its_session_is_not_kept(postgres_only):
    def zone():
        with connection.cursor() as cursor:
            cursor.execute("SHOW search_path")
            return cursor.fetchone()[0]

    @workflow
    def tenant(ctx):
        with ctx.unguarded():
            connection.cursor().execute("SET search_path = acme, public")
        ctx.wait_for_signal("t")
        return ctx.step(zone)

    with running(2):
        run = start(tenant)
        eventually(lambda: get_run(run.id).status == "suspended")
        signal("t")
        assert run.wait("45s").result == "acme, public"
