"""Run ids, tokens, topics, keys, subjects, rows and schedules of different tenants never meet."""

import io

import pytest
from django.core.exceptions import ValidationError
from django.core.management import CommandError, call_command
from django.db.models import Q
from hypothesis import given
from hypothesis import strategies as st

from django_durable import (
    ConfigError,
    Limit,
    RunNotFoundError,
    broadcast,
    forget,
    get_run,
    mint_webhook,
    schedule,
    signal,
    signal_with_start,
    start,
    tenant_names,
    unschedule,
    update,
    workflow,
)
from django_durable.models import BufferedSignal, Run, Schedule, SignalWaiter
from tests.app.models import Mark, Place
from tests.helpers.tenants import account, as_tenant

pytestmark = pytest.mark.usefixtures("tenants")
EVERYONE = ("a", "b", None)


@pytest.fixture
def paid():
    @workflow
    def await_payment(ctx, token="paid:1"):
        return ctx.wait_for_signal(token)

    return await_payment


def each_tenant(fn, tenants=EVERYONE):
    results = {}
    for tenant in tenants:
        with as_tenant(tenant):
            results[tenant] = fn(tenant)
    return results


def results_of(runs):
    return {tenant: Run.unscoped.get(pk=run.pk).result for tenant, run in runs.items()}


def test_tenants_share_an_id_a_token_and_a_key(durable, paid):
    runs = each_tenant(lambda tenant: start(paid, "paid:1", run_id="invoice-1"))
    durable.drain()
    sent = each_tenant(lambda tenant: signal("paid:1", str(tenant), idempotency_key="once"))
    durable.drain()
    assert {tenant: run.tenant for tenant, run in runs.items()} == {each: each for each in EVERYONE}
    assert {tenant: each.run_id for tenant, each in sent.items()} == {tenant: run.id for tenant, run in runs.items()}
    assert results_of(runs) == {"a": "a", "b": "b", None: "None"}


def test_a_run_is_found_by_either_id_and_only_by_its_tenant(durable, paid):
    with as_tenant("a"):
        run = start(paid, run_id="invoice-1")
        generated = start(paid)
        assert get_run("invoice-1") == get_run(run.id) == start(paid, run_id=run.id) == run
        assert Run.objects.get(pk="invoice-1") == Run.objects.get(Q(id__in=["invoice-1"])) == run
        assert list(Run.objects.exclude(id="invoice-1")) == [generated]
        assert start(paid, run_id=generated.id) == generated
    for tenant in ("b", None):
        with as_tenant(tenant):
            for run_id in ("invoice-1", run.id, generated.id):
                with pytest.raises(RunNotFoundError):
                    get_run(run_id)
            for taken in (run.id, generated.id):
                own = start(paid, run_id=taken)
                assert own.tenant == tenant
                assert get_run(taken) == get_run(own.id) == own == start(paid, run_id=taken)


def test_a_token_may_hold_either_form_of_the_runs_id(durable):
    @workflow
    def twice(ctx):
        return [ctx.wait_for_signal(f"approve:{ctx.run_id}") for _ in range(2)]

    with as_tenant("a"):
        run = start(twice, run_id="order-1")
        signal("approve:order-1", 1)
        signal(f"approve:{run.id}", 2)
        assert run.wait().result == [1, 2]


def test_a_stored_token_cannot_be_typed_by_another_tenant(durable, paid):
    with as_tenant("a"):
        run = start(paid, "paid:1")
        durable.drain()
        stored = SignalWaiter.objects.get(token="paid:1").token
    each_tenant(lambda tenant: signal(stored, "forged"), ["b", None])
    durable.drain()
    assert Run.unscoped.get(pk=run.pk).status == "suspended"
    assert each_tenant(lambda tenant: BufferedSignal.objects.count()) == {"a": 0, "b": 1, None: 1}


_TEXT = st.lists(st.sampled_from(["a", "/", "%", "%2F", "tenant=", "tenant=a/", "x" * 120]), min_size=1, max_size=4)
_TENANT = st.none() | st.text("a/%2F", min_size=1, max_size=3)


@given(_TENANT, _TENANT, _TEXT.map("".join), _TEXT.map("".join))
def test_stored_names_of_two_tenants_differ_and_fit(one, other, name, other_name):
    stored = tenant_names.qualify(name[:255], one)
    assert len(stored) <= 255
    assert tenant_names.qualify(stored, one) == stored
    assert one == other or stored != tenant_names.qualify(other_name[:255], other)


@pytest.mark.parametrize("tenant", ["a/b", "50%2F", "Ünï", "A", 7])
def test_any_tenant_sees_its_own_signals(durable, paid, tenant):
    with as_tenant("a"):
        signal("b/x")
    with as_tenant(tenant):
        signal("x" * 255, "long")
        assert BufferedSignal.objects.get().payload == "long"
        assert start(paid, "x" * 255, run_id="y" * 255).wait().result == "long"
        assert get_run("y" * 255).tenant == str(tenant)


@pytest.mark.parametrize("tenant", ["", "x" * 64, Mark(pk=1), True])
def test_a_bad_tenant_starts_nothing(durable, paid, tenant):
    with as_tenant(tenant), pytest.raises(ConfigError, match="tenant"):
        start(paid)
    assert not Run.unscoped.exists()


def test_a_restart_by_signal_stays_with_its_tenant(durable, paid):
    def send(tenant):
        return signal_with_start(paid, "t", run_id="r", token="t", payload=str(tenant), restart=True)

    for _ in range(2):
        runs = each_tenant(send)
    durable.drain()
    assert results_of(runs) == {"a": "a", "b": "b", None: "None"}
    assert each_tenant(lambda tenant: (Run.objects.count(), BufferedSignal.objects.count()))["a"] == (1, 0)


def test_a_broadcast_reaches_its_tenants_subscribers(durable):
    @workflow
    def listener(ctx):
        return ctx.subscribe("prices").wait()

    runs = each_tenant(lambda tenant: start(listener))
    durable.drain()
    assert all(each_tenant(lambda tenant: broadcast("prices", str(tenant), idempotency_key="k")).values())
    durable.drain()
    assert results_of(runs) == {"a": "a", "b": "b", None: "None"}


def test_forget_leaves_other_tenants_runs_about_the_same_key(durable, paid):
    mark = Mark.objects.create(key="x")
    each_tenant(lambda tenant: start(paid, subject=mark))
    each_tenant(lambda tenant: schedule("s", paid, "t", every="1d", subject=mark))
    with as_tenant("a"):
        assert forget(mark) == 1
    for model in (Run, Schedule):
        assert {each.tenant for each in model.objects.all_tenants()} == {"b", None}


@pytest.mark.parametrize("kind", ["run", "schedule", "signal", "broadcast"])
def test_forget_with_no_tenant_does_not_skip_tenants_in_silence(durable, paid, run_it, kind, caplog):
    mark = Mark.objects.create(key="x")
    store = {
        "run": lambda tenant: start(paid, subject=mark),
        "schedule": lambda tenant: schedule("s", paid, "t", every="1d", subject=mark),
        "signal": lambda tenant: signal("t", subject=mark),
        "broadcast": lambda tenant: broadcast("news", subject=mark),
    }[kind]

    def count():
        return sum(model.unscoped.count() for model in (Run, Schedule, BufferedSignal))

    store(None)
    forget(mark)
    assert count() == 0
    each_tenant(store)
    if kind == "run":
        assert forget(mark) == 1 and "no tenant is current, so their data stays" in caplog.text
    before = count()
    with pytest.raises(ConfigError, match="no tenant is current, so nothing was deleted"):
        forget(mark)
    with pytest.raises(ConfigError, match="not a boolean"):
        forget(mark, all_tenants="no")
    assert count() == before
    forget(mark, all_tenants=False)
    with pytest.raises(CommandError, match="leaves out"):
        run_it(f"forget app.Mark {mark.pk} --noinput")
    assert count() == 2
    forget(mark, all_tenants=True)
    assert count() == 0


def test_schedules_are_separate_and_start_runs_of_their_tenant(durable):
    @workflow
    def report(ctx, word: str):
        return [word, ctx.step(account.get)]

    each_tenant(lambda tenant: schedule("daily", report, str(tenant), every="1d"))
    with as_tenant("b"):
        assert unschedule("daily")
    durable.advance("1d")
    assert {run.tenant: run.result for run in Run.unscoped.all()} == {"a": ["a", "a"], None: ["None", None]}
    with as_tenant("a"):
        assert Schedule.objects.get(pk="daily").last_run_id == Run.objects.get().id


def test_a_workflows_cron_runs_with_no_tenant(durable):
    @workflow(cron="0 0 * * *")
    def nightly(ctx):
        return ctx.step(account.get)

    with as_tenant("a"):
        durable.advance("1d")
    assert [(run.tenant, run.result) for run in Run.unscoped.filter(workflow="nightly")] == [(None, None)]


def test_a_short_lived_state_is_seen_only_by_the_tenant_that_saved_it(durable, settings):
    settings.DURABLE = {**settings.DURABLE, "WATCH": ["app.Place"]}
    place = Place.objects.create()

    @workflow
    def opening(ctx):
        ctx.wait_until(Place, place.pk, Q(is_open=True))

    def save(is_open):
        place.is_open = is_open
        place.save()

    runs = each_tenant(lambda tenant: start(opening), "ab")
    durable.drain()
    for tenant in ("a", None):
        with as_tenant(tenant):
            save(True)
            save(False)
    durable.drain()
    assert dict(Run.unscoped.values_list("tenant", "status")) == {"a": "completed", "b": "suspended"}
    # A save with no tenant makes every tenant read its own row.
    save(True)
    durable.drain()
    assert Run.unscoped.get(pk=runs["b"].pk).status == "completed"


@pytest.mark.parametrize(("per_tenant", "running"), [(False, 1), (True, 3)])
def test_a_limit_is_shared_unless_it_is_per_tenant(durable, per_tenant, running):
    @workflow(limit=Limit("exports", concurrency=1, per_tenant=per_tenant))
    def export(ctx):
        ctx.sleep("1h")

    for _ in range(2):
        each_tenant(lambda tenant: start(export))
    durable.drain()
    assert Run.unscoped.filter(status="suspended").count() == running


def test_a_hook_and_a_live_address_work_under_any_tenant(durable, client, paid, tenants):
    @workflow
    def called_back(ctx):
        hook = ctx.webhook()
        ctx.set_event("url", hook.url)
        return hook.wait()

    tenants("Support")
    with as_tenant("a"):
        runs = [start(called_back), start(paid, "paid:1")]
        durable.drain()
        urls = [runs[0].events.get().value, mint_webhook("paid:1").url]
    with as_tenant("b"):
        other = start(paid, "paid:1")
        for url in urls:
            assert url.startswith("https://a.example.com/")
            assert client.post(url.removeprefix("https://a.example.com"), "1", "application/json").status_code == 202
        durable.drain()
        assert b"completed" in b"".join(client.get(runs[0].live_url).streaming_content)
        assert get_run(other.id).status == "suspended"
    assert [Run.unscoped.get(pk=run.pk).result for run in runs] == [1, 1]


def test_a_validator_runs_as_the_runs_tenant(durable, paid, admin_client):
    @paid.validator("note")
    def refuse(run, payload):
        raise ValidationError(f"Seen as {account.get()}")

    with as_tenant("a"):
        run = start(paid)
        assert update(run.id, "note").reason == "Seen as a"
    assert admin_client.post(f"/durable/runs/{run.id}/updates/note").json()["reason"] == "Seen as a"


def test_a_queryset_that_is_made_once_serves_each_tenant(durable, paid):
    shared = Run.objects.filter(pk="r")
    runs = each_tenant(lambda tenant: start(paid, run_id="r"))
    assert each_tenant(lambda tenant: list(shared.all())) == {tenant: [run] for tenant, run in runs.items()}


def test_a_command_without_a_tenant_does_not_skip_tenants_runs_in_silence(durable, paid, run_it):
    mark = Mark.objects.create(key="x")
    with as_tenant("a"):
        start(paid, subject=mark)
    with pytest.raises(CommandError, match="leaves out 1 run of tenants"):
        run_it("export")
    with pytest.raises(CommandError, match="leaves out what tenants have about the object"):
        run_it(f"forget {Mark._meta.label} {mark.pk} --noinput")
    start(paid, subject=mark)
    errors = io.StringIO()
    call_command("durable", "forget", Mark._meta.label, mark.pk, "--noinput", stderr=errors)
    assert "leaves out what tenants have about the object" in errors.getvalue()
    assert [each.tenant for each in Run.objects.all_tenants()] == ["a"]


def test_an_exported_run_is_replayed_by_the_id_that_it_was_given(durable, run_it, tmp_path):
    for tenant, run_id in (("a", "own"), ("a", "both"), ("b", "both")):
        with as_tenant(tenant):
            start("quick", run_id=run_id)
    file = tmp_path / "runs.jsonl"
    file.write_text(run_it("export --all-tenants"))
    assert "Run tenant=a/own," in run_it(f"replay own --from {file}")
    assert "Run tenant=b/both," in run_it(f"replay both --from {file} --tenant b")
    with pytest.raises(CommandError, match=r"Several tenants .* tenant=[ab]/both, tenant=[ab]/both"):
        run_it(f"replay both --from {file}")
