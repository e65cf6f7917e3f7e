"""`durable adopt` gives a tenant to what was stored before the site set TENANCY."""

import pytest
from django.core.management import CommandError
from django.db.models import Q

from django_durable import (
    broadcast,
    forget,
    get_run,
    mint_webhook,
    rewind,
    schedule,
    signal,
    start,
    unschedule,
    webhook_endpoint,
    workflow,
)
from django_durable.features.tenants import checks
from django_durable.models import Broadcast, Run, Schedule
from tests.app.models import Mark, Place
from tests.helpers.markers import WORD, places_with
from tests.helpers.tenants import PATH, account, as_tenant

ADOPT = f"adopt --by {__name__}.tenant_of --json"


def tenant_of(row):
    if "nobody" in str(row):
        return None
    return "gone" if "orphan" in str(row) else "a"


@pytest.fixture
def turn_on(settings):
    settings.DURABLE = {**settings.DURABLE, "WATCH": ["app.Place"]}

    def turn_on():
        settings.DURABLE = {**settings.DURABLE, "TENANCY": PATH}

    return turn_on


@pytest.fixture
def paid():
    @workflow
    def await_payment(ctx, token):
        return [ctx.wait_for_signal(token), ctx.step(account.get)]

    return await_payment


def test_an_adopted_run_goes_on_from_every_kind_of_wait(durable, turn_on, run_it, paid, client):
    place = Place.objects.create()

    @workflow
    def order(ctx):
        first = ctx.wait_for_any({"x": "first", "y": "never"})
        news = ctx.subscribe("news")
        child = ctx.start_child(paid, "child")
        waits = [
            lambda: ctx.wait_for_signal(f"paid:{ctx.run_id}"),
            lambda: ctx.wait_for_signal("minted"),
            lambda: ctx.wait_until(Place, place.pk, Q(is_open=True)),
            child.wait,
        ]
        return [first[1], *ctx.parallel(waits), news.wait(), news.wait(), ctx.wait_for_signal("early")]

    run = start(order, run_id="order-1")
    signal("first", 1, idempotency_key="k")
    durable.drain()
    hook = mint_webhook("minted")
    schedule("daily", paid, "t", every="1d")
    broadcast("news", "before")
    signal("early", "kept")
    turn_on()
    with as_tenant("a"):
        signal("child", "sent before adoption")
        broadcast("news", "after")
    durable.drain()
    assert run_it(f"{ADOPT} --dry-run")["unfinished"] == 2
    done = run_it(ADOPT)
    assert done == {**done, "runs": 2, "schedules": 1, "signals": 1, "problems": [], "unfinished": 0}
    with as_tenant("a"):
        assert get_run("order-1") == start(order, run_id="order-1") == run
        assert signal("first", 2, idempotency_key="k").duplicate
        signal("paid:order-1", "paid")
        client.post(hook.url, '"called"', "application/json")
        for is_open in (True, False):
            place.is_open = is_open
            place.save()
        expected = [1, "paid", "called", None, ["sent before adoption", "a"], "before", "after", "kept"]
        assert run.wait().result == expected
        assert Schedule.objects.get().name == "daily"
        assert unschedule("daily")
    assert start(order, run_id="order-1").tenant is None
    assert run_it(ADOPT)["signals"] == 0


def test_a_run_between_two_waits_takes_its_signals_and_webhooks_along(durable, turn_on, run_it, client):
    @workflow
    def slow_reader(ctx):
        first = ctx.wait_for_signal("nobody's")
        ctx.sleep("1h")
        return [first, ctx.wait_for_signal("nobody's"), ctx.wait_for_signal("nobody's")]

    run = start(slow_reader)
    hook = mint_webhook("nobody's")
    for number in (1, 2):
        signal("nobody's", number)
    signal("nobody waits")
    durable.drain()
    turn_on()
    assert run_it(ADOPT)["messages"] == 1
    client.post(hook.url, "3", "application/json")
    durable.advance("1h")
    assert run.wait().result == [1, 2, 3]


def test_a_rewind_after_adoption_delivers_the_signal_again(durable, turn_on, run_it, paid):
    run = start(paid, "t")
    signal("t", "once")
    assert run.wait().result == ["once", None]
    turn_on()
    run_it(ADOPT)
    with as_tenant("a"):
        rewind(run.id, 1)
        assert run.wait().result == ["once", "a"]


def test_what_cannot_be_adopted_is_named_and_left_as_it_was(durable, turn_on, run_it, paid, capsys, caplog):
    for name in ("nobody", "orphan", "same-id", "same-token", "fine"):
        start(paid, name, run_id=name)
    durable.drain()
    turn_on()
    with as_tenant("a"):
        start(paid, "other", run_id="same-id")
        start(paid, "same-token")
    start(paid, "new", run_id="nobody-since")
    durable.drain()
    checks.warn_of_runs_to_adopt()
    assert "have no tenant (5)" in caplog.text
    with pytest.raises(CommandError, match="Some rows were not adopted"):
        run_it(ADOPT.removesuffix(" --json"))
    output = capsys.readouterr().out
    assert "run 'orphan': LookupError" in output
    assert "run 'same-id': Tenant 'a' has since started a run with this id" in output
    assert "waits on 'same-token' too" in output
    assert set(Run.objects.values_list("pk", flat=True)) == {
        "nobody",
        "nobody-since",
        "orphan",
        "same-id",
        "same-token",
    }
    assert signal("same-token").run_id == "same-token"


@pytest.mark.parametrize("has_ended", [False, True])
def test_the_tenant_forgets_what_was_sent_before_adoption(durable, turn_on, run_it, has_ended):
    @workflow
    def reader(ctx, is_first):
        if is_first:
            ctx.wait_for_signal(f"earlier:{WORD}")
            ctx.continue_as_new(False)
        ctx.subscribe("news")
        ctx.wait_for_signal(f"own:{WORD}")
        if not has_ended:
            ctx.sleep("1d")

    @workflow
    def listener(ctx):
        ctx.subscribe("news")
        ctx.wait_for_signal("bob's")
        ctx.sleep("1d")

    ann, bob, cy = (Mark.objects.create(key=name) for name in ("ann", "bob", "cy"))
    start(reader, True, subject=ann)
    start(listener)
    signal(f"earlier:{WORD}", idempotency_key="k")
    signal(f"own:{WORD}", idempotency_key="k")
    signal("bob's", idempotency_key=f"bob-{WORD}", subject=bob)
    durable.drain()
    broadcast("news", WORD, idempotency_key=WORD, subject=ann)
    broadcast("news", "kept", idempotency_key="kept", subject=cy)
    durable.drain()
    turn_on()
    run_it(ADOPT)
    with as_tenant("b"):
        forget(ann)
    assert Broadcast.unscoped.count() == 2
    with as_tenant("a"):
        assert (forget(ann), forget(bob), forget(cy)) == (1, 0, 0)
    assert places_with(WORD) == set()
    assert Broadcast.unscoped.get().payload == "kept"


def test_an_old_message_stays_until_each_tenant_that_adopted_it_has_forgotten_it(durable, turn_on, run_it, paid):
    ann = Mark.objects.create(key="ann")
    for tenant in "ab":
        start(paid, tenant, run_id=tenant, subject=ann)
    broadcast("news", WORD, idempotency_key=WORD, subject=ann)
    signal("not waited on yet", WORD, idempotency_key=WORD, subject=ann)
    turn_on()
    run_it(f"adopt --by {__name__}.tenant_by_id")
    before = places_with(WORD)
    forget(ann, all_tenants=False)
    with as_tenant("a"):
        assert forget(ann) == 1
    assert places_with(WORD) == before != set()
    with as_tenant("b"):
        assert forget(ann) == 1
    assert places_with(WORD) == set()


def tenant_by_id(row):
    return row.id if isinstance(row, Run) else None


def test_an_endpoint_knows_a_repeat_from_before_tenancy(durable, settings, turn_on, run_it, rf, paid):
    settings.DURABLE = {**settings.DURABLE, "WEBHOOK_VERIFIERS": {"any": "builtins.bool"}}
    handled = []

    @webhook_endpoint(verifier="any", delivery_id=lambda request, event: event["id"])
    def endpoint(request, event):
        handled.append((account.get(), event["id"]))

    def deliver(tenant, number):
        with as_tenant(tenant):
            return endpoint(rf.post("/events", {"id": number}, "application/json")).status_code

    start(paid, "t")
    assert deliver(None, 1) == 202
    turn_on()
    assert deliver("a", 1) == 200
    run_it(ADOPT)
    assert [deliver(tenant, 1) for tenant in ("a", None, "new", "new")] == [200, 200, 202, 200]
    assert [deliver(tenant, 2) for tenant in (None, "a", "a")] == [202, 202, 200]
    assert handled == [(None, 1), ("new", 1), (None, 2), ("a", 2)]
