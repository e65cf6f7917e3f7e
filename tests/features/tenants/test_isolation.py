"""Tenant A uses every page, route, function and command beside a full set of tenant B's rows.

Each list of ways in is compared with what the package has, so a new one fails here until it is covered.
"""

import inspect
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote as quote_url

import pytest
from asgiref.sync import async_to_sync
from django.apps import apps
from django.contrib import admin
from django.contrib.admin.utils import quote
from django.core import serializers
from django.core.management import CommandError, load_command_class
from django.urls import reverse

import django_durable as durable_api
from django_durable import DurableError, Limit, current_step, models, start, tenancy, urls, workflow
from django_durable.admin.actions import ACTIONS
from django_durable.features.pauses.models import Pause
from django_durable.models import Approval, BufferedSignal, Run, Schedule, Webhook
from django_durable.worker.models import Worker
from tests.app.models import Mark
from tests.helpers.admin import hidden
from tests.helpers.tenants import as_tenant

# It is in every name and value that only B has.
SECRET = "zebra"
PUBLIC_MODELS = [getattr(models, name) for name in models.__all__]


def speak(word):
    current_step().emit(word)


def fail(word):
    raise ValueError(f"{word} is out of stock")


@pytest.fixture
def site(durable, tenants, admin_user):
    """Give tenant A its rows, and return a function that gives them to another tenant."""

    @workflow
    def everything(ctx, word):
        ctx.set_event("word", word)
        ctx.set_labels(word=word)
        ctx.step(speak, word)
        sources = {
            "hook": ctx.webhook(),
            "approval": ctx.request_approval(f"Pay {word}?", users=[admin_user.pk]),
            "news": ctx.subscribe("news"),
            "own news": ctx.subscribe(f"news-{word}"),
            "child": ctx.start_child(waiting, f"child-{word}"),
            "token": "approve:1",
        }
        return ctx.wait_for_any(sources)

    @workflow
    def waiting(ctx, token):
        ctx.wait_for_signal(token)

    @workflow(limit=Limit("shared", concurrency=1, key=lambda word: word))
    def limited(ctx, word):
        ctx.sleep("1d")

    @workflow
    def failing(ctx, word):
        ctx.step(speak, word)
        ctx.step(fail, word)

    subject = Mark.objects.create(key="customer")

    def fill(tenant, word):
        with as_tenant(tenant):
            durable_api.broadcast(f"unheard-{word}", word)
            start(everything, word, run_id="invoice-1", subject=subject, labels={"customer": 7})
            for run_id in ("failed-1", f"failed-{word}"):
                start(failing, word, run_id=run_id)
            for _ in range(2):
                start(limited, word)
            for name in ("daily", f"daily-{word}"):
                durable_api.schedule(name, failing, word, every="1d", subject=subject)
            durable_api.mint_webhook(f"minted-{word}")
            durable_api.signal(f"spare-{word}", word, idempotency_key=word)
            durable_api.signal(f"taken-{word}", word, idempotency_key=word)
            start(waiting, f"taken-{word}")
            durable.drain()
            durable_api.rewind(f"failed-{word}", 1, by=word)
            durable_api.update("invoice-1", "unread", word)
            durable.drain()
            due = start(failing, word, queue=f"queue-{word}")
            assert all(model.objects.exists() for model in PUBLIC_MODELS)
        now = due.created_at
        running = [{"id": due.id, "workflow": "failing", "steps": [word]}]
        values = {"queues": [], "workflows": [], "format": 3, "concurrency": 8, "stopping": False, "pid": 1}
        later = now.replace(year=now.year + 4)
        times = {"started_at": now, "beat_at": now, "late_at": later, "expires_at": later}
        row = Worker.objects.filter(pk="w").first() or Worker(pk="w", running=[], busy=0, **values, **times)
        row.running = row.running + running
        row.busy += 1
        row.save()

    fill("a", "apple")
    fill.subject = subject
    return fill


def rows_of(tenant):
    """Return all that is stored for the tenant, also in the tables that are not public."""
    with as_tenant(tenant):
        querysets = [model.objects.all() for model in PUBLIC_MODELS]
        for model in apps.get_app_config("django_durable").get_models():
            if model not in PUBLIC_MODELS and hasattr(model, "run_id"):
                querysets.append(model.objects.filter(run__tenant=tenant))
        return [serializers.serialize("json", rows.order_by("pk")) for rows in querysets]


@pytest.fixture
def beside_b(site):
    """Add B's rows, act as A, and check afterwards that B's rows are as they were."""
    site("b", SECRET)
    durable_api.pause("failing")
    before = rows_of("b")
    with as_tenant("a"):
        yield
    assert rows_of("b") == before
    assert [each.name for each in Pause.objects.all()] == ["failing"]


def admin_paths(tenant):
    """Yield the path of each of our admin's pages, filled in with each of the tenant's rows and each action."""
    names = [*ACTIONS, "pause", "resume", "run"]
    for model, model_admin in admin.site._registry.items():
        if model._meta.app_label != "django_durable":
            continue
        with as_tenant(tenant):
            keys = [quote(str(pk)) for pk in model.objects.values_list("pk", flat=True)]
        if model is Run:
            keys = [each for each in keys if "invoice" in each or "failed" in each][:3]
        for pattern in model_admin.urls:
            route = f"/admin/django_durable/{model._meta.model_name}/{pattern.pattern}"
            unknown = set(re.findall(r"<\w+:(\w+)>", route)) - {"object_id", "name"}
            assert not unknown, f"Teach this test what to put in {route}"
            for key in keys if "object_id" in route else [""]:
                for name in names if ":name>" in route else [""]:
                    yield re.sub(r"<\w+:name>", name, re.sub(r"<\w+:object_id>", quote_url(key), route)), bool(key)


QUERIES = {
    "run": [
        "?attention=needed",
        "?due=now",
        "?tenant=b",
        *(
            f"?q={term}"
            for term in ["invoice", "1", "failed", "customer=7", "approve:1", "Mark 1", "tenant=b/invoice-1"]
        ),
    ],
    "approval": ["?show=all", "?q=Pay"],
    "overview": ["?exact"],
}


def read_everything(client, run_it):
    """Return what A is shown by each way of reading."""
    paths = {path for path, _ in admin_paths("a") if "/do/" not in path or "invoice" in path}
    paths |= {f"/admin/django_durable/{name}/{query}" for name, queries in QUERIES.items() for query in queries}
    paths |= {"/admin/", "/durable/runs", "/durable/runs/invoice-1", "/durable/runs/invoice-1/events/word"}
    with as_tenant("a"):
        for group in durable_api.stats()["failures"]:
            query = f"?status=failed&workflow={group['workflow']}&cause={group['cause']}"
            paths |= {f"/admin/django_durable/overview/failures/{name}{query}" for name in ("", "retry/")}
        shown = {path: client.get(path).text for path in sorted(paths)}
        shown["stats"] = repr([durable_api.stats(), durable_api.stats(exact=True)])
        shown["models"] = repr([model.objects.count() for model in PUBLIC_MODELS])
    for line in ("list", "stats", "check", "schedules", "show invoice-1", "prune --older-than 0s --signals --dry-run"):
        shown[line] = run_it(f"{line} --tenant a")
    drawn_anew = r'key=\w+|name="(key|csrfmiddlewaretoken|sweep)" value="[^"]*"|nonce="[^"]*"'
    return {name: re.sub(drawn_anew, "", text) for name, text in shown.items()}


def test_what_a_sees_is_the_same_with_and_without_b(site, admin_client, run_it, durable):
    with durable._clock.frozen():
        # B's drain would run A's due run.
        due = list(Run.unscoped.filter(queue="queue-apple").values_list("pk", "due_at"))
        alone = read_everything(admin_client, run_it)
        Run.unscoped.filter(pk=due[0][0]).update(due_at=None)
        site("b", SECRET)
        Run.unscoped.filter(pk=due[0][0]).update(due_at=due[0][1])
        beside = read_everything(admin_client, run_it)
    assert "apple" in alone["/admin/django_durable/overview/"]
    assert beside.keys() == alone.keys()
    for name, text in beside.items():
        assert text == alone[name], name


def test_no_admin_page_opens_or_changes_a_row_of_b(beside_b, admin_client):
    form = {"token": "approve:1", "payload": "1", "position": 9, "index": 0, "_approve": "", "post": "yes", "to": "1"}
    for path, names_a_row in admin_paths("b"):
        if names_a_row:
            for response in (admin_client.get(path), admin_client.post(path, form)):
                assert response.status_code in (302, 403, 404), path
                assert SECRET not in response.text or SECRET in path, path
            # Django repeats the id that was asked for in a message on the next page.
            admin_client.cookies.pop("messages", None)


@pytest.mark.parametrize("select_across", ["0", "1"])
def test_no_bulk_action_reaches_b(beside_b, admin_client, select_across):
    for model, model_admin in admin.site._registry.items():
        if model._meta.app_label == "django_durable" and model in PUBLIC_MODELS:
            path = f"/admin/django_durable/{model._meta.model_name}/"
            keys = [str(pk) for pk in model.unscoped.values_list("pk", flat=True)]
            for action in model_admin.get_actions(admin_client.get(path).wsgi_request):
                form = {"action": action, "_selected_action": keys, "select_across": select_across, "index": 0}
                asked = admin_client.post(path, form)
                admin_client.post(path, {**form, **hidden(asked), "post": "yes", "to": "1"})
    assert not Run.objects.unfinished().exists()


def test_each_action_on_a_run_of_a_leaves_b_alone(beside_b, admin_client):
    form = {"token": "approve:1", "payload": "1", "name": "x", "to": "1"}
    for name in ACTIONS:
        path = reverse("admin:django_durable_run_do", args=["invoice-1", name])
        admin_client.post(path, {**hidden(admin_client.get(path)), **form})
    assert not Run.objects.filter(pk="invoice-1").exists()


def test_a_tenant_cannot_pause_the_site(beside_b, admin_client):
    for name, form in (("pause", {"what": "workflow:everything"}), ("resume", {"pause": Pause.objects.get().pk})):
        assert admin_client.post(f"/admin/django_durable/overview/pauses/{name}/", form).status_code == 403


def test_no_route_reaches_b(beside_b, admin_client):
    with as_tenant("b"):
        run = Run.objects.get(pk="invoice-1")
        approval = Approval.objects.get()
        hook = Webhook.objects.get(run=None)
    run_id = quote_url(run.id)
    requests = {
        "approval": [("get", f"approvals/{approval.pk}/", 404), ("post", f"approvals/{approval.pk}/", 404)],
        "approvals": [("get", "approvals/", 200)],
        "signal": [("post", "signals/approve:1", 202), ("post", "signals/tenant=b/approve:1", 202)],
        "run": [("get", f"runs/{run_id}", 404)],
        "cancel": [("post", f"runs/{run_id}/cancel", 404)],
        "retry": [("post", "runs/tenant=b/failed-1/retry", 404)],
        "update": [("post", f"runs/{run_id}/updates/x", 404)],
        "event": [("get", f"runs/{run_id}/events/word", 404)],
        "runs": [("get", f"runs?parent={run_id}", 200), ("post", "runs", 201)],
        "webhooks": [("post", "webhooks", 201)],
        "webhook": [("delete", f"webhooks/{hook.token}", 404)],
        # Its address is its credential.
        "live": [],
    }
    assert requests.keys() == {each.name for each in urls.urlpatterns}
    bodies = {"runs": {"workflow": "waiting", "input": "x", "run_id": run.id}, "webhooks": {"token": "approve:1"}}
    for method, path, status in (each for listed in requests.values() for each in listed):
        body = {"data": bodies.get(path, {}), "content_type": "application/json"} if method == "post" else {}
        response = getattr(admin_client, method)(f"/durable/{path}", **body)
        assert (response.status_code, SECRET in response.text) == (status, False), path


def calls(subject, user):
    """Return the arguments with which each function for views is called: with B's stored names, and with its own."""
    with as_tenant("b"):
        ids = [*Run.objects.values_list("pk", flat=True), "failed-1", "invoice-1"]
        approval_id = Approval.objects.get().pk
        secrets = [each.token for each in Webhook.objects.all()]
        schedules = [*Schedule.objects.values_list("pk", flat=True), "daily"]
        tokens = [*BufferedSignal.objects.values_list("token", flat=True), "tenant=b/approve:1", "approve:1"]
    by_id = [((each,), {}) for each in ids]
    return {
        "get_run": by_id,
        "get_event": [((each, "word"), {}) for each in ids],
        "read_stream": by_id,
        "update": [((each, "x"), {}) for each in ids],
        "dismiss": by_id,
        "retry": by_id,
        "rewind": [((each, 1), {}) for each in ids],
        "cancel": by_id,
        "start": [(("waiting", "x"), {"run_id": each, "restart": True}) for each in ids],
        "signal": [((each,), {}) for each in tokens],
        "signal_with_start": [(("waiting", "x"), {"run_id": each, "token": "approve:1"}) for each in ids],
        "broadcast": [(("news",), {}), (("tenant=b/news",), {})],
        "decide": [((approval_id, user), {"approved": True})],
        "withdraw": [((approval_id,), {})],
        "mint_webhook": [(("tenant=b/approve:1",), {})],
        "revoke_webhook": [((each,), {}) for each in secrets],
        "schedule": [((each, "waiting", "x"), {"every": "1h"}) for each in schedules],
        "unschedule": [((each,), {}) for each in schedules],
        "forget": [((subject,), {})],
        "stats": [((), {})],
        "pause": [(("everything",), {})],
        "resume": [(("failing",), {})],
    }


# These read and change no row. `tick` advances every tenant's runs, each as its own tenant.
NOT_FOR_VIEWS = {
    *("create_workflow", "current_context", "current_step", "parse_duration", "step", "tick", "workflow"),
    "webhook_endpoint",
}


@pytest.mark.parametrize("prefix", ["", "a"])
def test_no_function_reaches_b(site, beside_b, admin_user, prefix):
    covered = calls(site.subject, admin_user)
    functions = {name for name in durable_api.__all__ if inspect.isfunction(getattr(durable_api, name))}
    assert functions - NOT_FOR_VIEWS == {each + name for name in covered for each in ("", "a")}
    for name, arguments in covered.items():
        function = getattr(durable_api, prefix + name)
        for args, kwargs in arguments:
            with suppress(DurableError):
                result = (async_to_sync(function) if prefix else function)(*args, **kwargs)
                assert getattr(result, "tenant", "a") == "a"
                assert SECRET not in repr(result) or SECRET in repr([args, kwargs]), name


def test_no_command_reaches_b(site, beside_b, run_it):
    with as_tenant("b"):
        approval_id = Approval.objects.get().pk
    lines = [
        *("list --label-is customer=7", "show tenant=b/invoice-1", "stats", "check", "schedules"),
        *("schedules pause tenant=b/daily", "schedules run tenant=b/daily", "schedules remove daily"),
        *("start waiting '\"x\"' --run-id tenant=b/failed-1", "signal tenant=b/approve:1", "broadcast news"),
        *("dismiss tenant=b/failed-1", f"withdraw {approval_id}", "retry --workflow failing"),
        *("rewind --workflow failing --to 1", "cancel --label-is customer=7", "cancel --status suspended"),
        *(f"forget app.Mark {site.subject.pk} --noinput", "prune --older-than 0s --signals"),
        *("forget-tenant b --noinput", "adopt --by builtins.repr", "export", "replay tenant=b/invoice-1"),
        *("pause everything", "resume failing"),
    ]
    parser = load_command_class("django_durable", "durable").create_parser("manage.py", "durable")
    (actions,) = (each.choices for each in parser._actions if each.dest == "action")
    # It changes how values are stored, and no value.
    assert actions.keys() - {"reencrypt"} == {line.split()[0] for line in lines}
    for line in lines:
        with suppress(CommandError), as_tenant(None):
            assert SECRET not in run_it(f"{line} --tenant a"), line


def test_with_no_tenant_only_a_superuser_and_the_site_wide_commands_see_tenants(
    site, client, staff, admin_user, run_it
):
    assert not any(model.objects.exists() for model in PUBLIC_MODELS)
    assert run_it("list --json") == []
    assert len(run_it("list --all-tenants --json")) == Run.objects.all_tenants().count() > 0
    assert run_it("check --json")["checked"] == Run.objects.all_tenants().unfinished().count()
    assert durable_api.stats()["waiters"] == 0 < durable_api.stats(all_tenants=True)["waiters"]
    client.force_login(staff("sam", "view_run"))
    assert "invoice-1" not in client.get("/admin/django_durable/run/").text
    client.force_login(admin_user)
    assert '<a href="?tenant=a">a</a>' in client.get("/admin/django_durable/run/").text


def test_a_superuser_acts_for_the_tenant_of_the_run_on_the_page(site, admin_client):
    site("b", SECRET)
    before = rows_of("b")
    path = reverse("admin:django_durable_run_do", args=[quote("tenant=a/invoice-1"), "signal"])
    admin_client.post(path, {**hidden(admin_client.get(path)), "token": "approve:1", "payload": "5"})
    with as_tenant("a"):
        assert BufferedSignal.objects.get(token="approve:1").payload == 5
    assert rows_of("b") == before


def test_a_user_cannot_act_for_a_current_tenant_that_they_may_not_see(site, tenants, client, staff, rf):
    tenants("Support")
    user = staff("sam", "view_run", "send_signal", "add_run", last_name="b")
    client.force_login(user)
    before = rows_of("a")
    with as_tenant("a"):
        assert client.get("/durable/runs").json()["runs"] == []
        assert client.post("/durable/signals/approve:1").status_code == 403
        assert (
            client.post("/durable/runs", {"workflow": "waiting", "input": "x"}, "application/json").status_code == 403
        )
        request = rf.get("/")
        request.user = user
        assert not Run.objects.visible_to(request).exists()
        user.last_name = "a b"
        assert Run.objects.visible_to(request).count() == Run.objects.count()
        assert not tenancy.has_scope()
    assert rows_of("a") == before


def test_dumpdata_writes_every_tenants_rows(site):
    assert all(model._default_manager.exists() and model._base_manager.exists() for model in PUBLIC_MODELS)


def test_the_engine_never_depends_on_the_callers_scope():
    """A query through `objects` would miss a tenant's rows in a worker, which has no tenant."""
    package = Path(durable_api.__file__).parent
    scoped = re.compile(rf"\b({'|'.join(models.__all__)})\.objects\b")
    engine = [*package.glob("engine/**/*.py"), *package.glob("worker/*.py"), *package.glob("features/*/calls.py")]
    assert [path.name for path in engine if scoped.search(path.read_text())] == []
