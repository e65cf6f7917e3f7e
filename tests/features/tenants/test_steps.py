"""The site's code runs as the run's tenant, and never as another."""

import asyncio

import pytest
from django import forms
from django.core.management import CommandError, call_command

from django_durable import (
    Limit,
    broadcast,
    cancel,
    current_step,
    lifecycle,
    schedule,
    signal,
    start,
    step,
    tick,
    workflow,
)
from django_durable.models import Approval, BufferedSignal, Run, Schedule, SignalReceipt
from tests.app.flows.accounts import tenant_of_each_step
from tests.helpers import tenants as site
from tests.helpers.processes import eventually
from tests.helpers.tenants import account, as_tenant

pytestmark = pytest.mark.usefixtures("tenants")
EXPECTED = ["plain", "atomic", "timed", "async", "branch", "child"]


def who():
    return account.get()


def check_results(runs):
    for tenant, run in runs.items():
        stored = Run.unscoped.get(pk=run.pk)
        assert stored.result == dict.fromkeys(EXPECTED, tenant), stored.error
        assert [child.tenant for child in stored.children.all()] == [tenant]


def start_for_each():
    runs = {}
    for tenant in ("a", "b", None):
        with as_tenant(tenant):
            runs[tenant] = start(tenant_of_each_step, run_id="same")
    return runs


def test_every_kind_of_step_has_the_runs_tenant_in_a_worker(worker):
    runs = start_for_each()
    worker(durable={"TENANCY": site.PATH})
    eventually(lambda: not Run.unscoped.unfinished().exists())
    check_results(runs)


@pytest.mark.django_db(transaction=True)
def test_the_tenant_of_whoever_calls_tick_reaches_no_run():
    runs = start_for_each()
    with as_tenant("c"):
        tick()
        assert account.get() == "c"
    check_results(runs)


def test_the_rest_of_the_sites_code_has_the_runs_tenant(durable, django_capture_on_commit_callbacks):
    seen = {}

    def note(place):
        seen[place] = account.get()
        return place

    @step(limit=Limit("per-step", concurrency=1, key=lambda: note("step's key")))
    def work():
        current_step().on_recorded(lambda error: note("on_recorded"))

    @workflow(limit=Limit("per-run", concurrency=1, key=lambda: note("child's key")))
    def child(ctx):
        pass

    @workflow
    async def parent(ctx):
        await asyncio.gather(ctx.step(work), ctx.start_child(child))
        with ctx.unguarded():
            note("unguarded")
        return ctx.tenant

    def receiver(run, **kwargs):
        note("receiver")

    with as_tenant("a"):
        run = start(parent)
    lifecycle.run_ended.connect(receiver)
    try:
        with as_tenant("b"), django_capture_on_commit_callbacks(execute=True):
            durable.drain()
    finally:
        lifecycle.run_ended.disconnect(receiver)
    assert run.wait().result == "a"
    assert seen == dict.fromkeys(["step's key", "child's key", "on_recorded", "unguarded", "receiver"], "a")


def test_a_tenant_in_a_thread_local_reaches_coroutines_their_threads_and_branches(durable, tenants):
    tenants("ThreadLocal")
    current = site.ThreadLocal().current

    async def look():
        return [current(), await asyncio.to_thread(current), await Run.objects.filter(pk="r").aexists()]

    @workflow
    def looks_around(ctx):
        return ctx.step(look)

    @workflow
    def measures(ctx):
        def branch():
            with ctx.unguarded():
                ctx.sleep(0)
                return current()

        return ctx.parallel([branch, branch])

    with site.ThreadLocal().activate("a"):
        runs = [start(looks_around, run_id="r"), start(measures)]
    assert [run.wait().result for run in runs] == [["a", "a", True], ["a", "a"]]


class CostCentreForm(forms.Form):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.fields["centre"] = forms.ChoiceField(choices=lambda: [(f"of-{account.get()}",) * 2])


@pytest.mark.parametrize("page", ["url", "site_url"])
def test_an_approvals_form_has_its_tenant_for_a_user_who_sees_several(durable, tenants, client, staff, page):
    tenants("Support")
    user = staff("sam", last_name="a b")

    @workflow
    def payout(ctx):
        return ctx.request_approval("Pay?", form=CostCentreForm, users=[user.pk]).wait().data

    with as_tenant("a"):
        run = start(payout)
        durable.drain()
        path = getattr(Approval.objects.get(), page).removeprefix("https://a.example.com")
    client.force_login(user)
    assert "of-a" in client.get(path).text
    assert client.post(path, {"_approve": "", "centre": "of-a"}).status_code == 302
    assert run.wait().result == {"centre": "of-a"}


@pytest.fixture
def two_steps():
    @workflow
    def two_steps(ctx):
        ctx.step(who)
        ctx.wait_for_signal("go", timeout="1h")
        return ctx.step(who)

    return two_steps


def test_a_deleted_tenants_run_is_blocked_and_goes_on_if_the_tenant_comes_back(durable, two_steps):
    runs = {}
    for tenant in "ab":
        with as_tenant(tenant):
            runs[tenant] = start(two_steps)
            signal("go")
    site.deleted.add("a")
    durable.drain()
    blocked = runs["a"].wait()
    assert (blocked.status, blocked.checkpoints.count()) == ("blocked", 0)
    assert "Activating tenant 'a' raised LookupError: There is no account a." in blocked.error
    assert runs["b"].wait().result == "b"
    site.deleted.clear()
    durable.advance("2m")
    assert runs["a"].wait().result == "a"


def test_a_deleted_tenants_schedule_starts_no_more_runs_until_the_tenant_comes_back(durable):
    @workflow
    def report(ctx):
        return ctx.step(site.account.get)

    def statuses(tenant):
        return [each.status for each in Run.unscoped.filter(tenant=tenant)]

    for tenant in "ab":
        with as_tenant(tenant):
            schedule("s", report, every="1m")
    site.deleted.add("a")
    durable.advance("4m")
    assert (statuses("a"), statuses("b")) == (["blocked"], ["completed"] * 4)
    assert "forget-tenant" in Schedule.unscoped.get(tenant="a").error
    site.deleted.clear()
    durable.advance("1m")
    assert (len(statuses("a")), Schedule.unscoped.get(tenant="a").error) == (2, "")


def test_a_schedule_goes_on_starting_runs_while_the_tenant_cannot_be_looked_up(durable, monkeypatch):
    @workflow
    def report(ctx):
        return ctx.step(site.account.get)

    def activate(self, tenant):
        if tenant is not None:
            raise RuntimeError("The directory of tenants does not answer.")
        return as_tenant(None)

    with as_tenant("a"):
        schedule("s", report, every="1m")
    monkeypatch.setattr(site.Accounts, "activate", activate)
    durable.advance("4m")
    assert [each.status for each in Run.unscoped.all()] == ["blocked"] * 4


def test_a_site_that_falls_back_on_another_tenant_runs_no_step(durable, two_steps, monkeypatch):
    monkeypatch.setattr(site.Accounts, "activate", lambda self, tenant: as_tenant("default"))
    with as_tenant("a"):
        run = start(two_steps)
    assert "current() then gave 'default'" in run.wait().error
    assert not run.checkpoints.exists()


def test_a_worker_without_the_setting_runs_no_tenants_step(durable, two_steps, settings):
    with as_tenant("a"):
        run = start(two_steps)
    settings.DURABLE = {}
    assert 'DURABLE["TENANCY"] is not set' in run.wait().error
    assert not run.checkpoints.exists()


def test_a_deleted_tenants_rows_can_be_cancelled_and_deleted(durable, two_steps, run_it):
    for tenant in "ab":
        with as_tenant(tenant):
            start(two_steps, run_id="r")
            start(two_steps)
            schedule("s", two_steps, every="1d")
            signal("spare")
            broadcast("news", idempotency_key="k")
    durable.drain()
    site.deleted.add("a")
    assert run_it("cancel r --tenant a --json")["cancelled"]
    with pytest.raises(CommandError, match="Tenant 'a' cannot be activated"):
        run_it("signal go --tenant a")
    assert run_it("forget-tenant a --noinput --json") == {"runs": 2}
    with as_tenant("b"):
        assert cancel("r")
        for model, count in ((Run, 2), (Schedule, 1), (BufferedSignal, 1)):
            assert model.objects.count() == model.objects.all_tenants().count() == count
    assert SignalReceipt.unscoped.get().token.endswith("tenant=b/news")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("nowhere.Accounts", "cannot be loaded"),
        ("os.PathLike", "not a subclass"),
        ("django_durable.Tenancy", "current"),
    ],
)
def test_a_bad_setting_fails_the_system_check(settings, path, message):
    settings.DURABLE = {"TENANCY": path}
    with pytest.raises(CommandError, match=message):
        call_command("check", tags=["durable"])
