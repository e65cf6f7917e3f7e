"""`dumpdata` and `loaddata` keep every table whole, and every run goes on afterwards."""

import json
from datetime import timedelta
from decimal import Decimal

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connections
from django.db.models import Q

import django_durable as durable_api
from django_durable import Limit, current_step, get_event, get_run, read_stream, schedule, signal, start, step, workflow
from django_durable.db import files
from django_durable.db.base_models import PinnedQuerySet
from django_durable.features.encryption.models import StoredFile
from django_durable.features.monitoring.models import HourlyCount
from django_durable.features.webhooks import store as webhook_store
from django_durable.models import Approval, Broadcast, BufferedSignal, Checkpoint, Run, Webhook
from django_durable.runs import past_tokens
from django_durable.worker.main import WorkerProcess
from tests.app.models import Mark
from tests.helpers.providers import post

MODELS = [model for model in apps.get_app_config("django_durable").get_models() if not model._meta.proxy]


def tables(alias):
    """Every row of ours, as the database has it."""
    found = {}
    with connections[alias].cursor() as cursor:
        for model in MODELS:
            columns = ", ".join(connections[alias].ops.quote_name(each.column) for each in model._meta.concrete_fields)
            cursor.execute(f"SELECT {columns} FROM {model._meta.db_table} ORDER BY 1")
            found[model._meta.db_table] = cursor.fetchall()
    return found


@pytest.fixture
def everything(durable, settings, staff):
    """Fill every table, with a run that is about to use each. Returns a function that lets the runs finish."""
    settings.DURABLE = {**settings.DURABLE, "WATCH": ["app.Mark"]}
    ann, bob, cy = staff("ann"), staff("bob"), staff("cy")
    voters, excluded = [ann.pk, bob.pk], [cy.pk]
    row = Mark.objects.create()
    row_pk = row.pk

    @step(limit=Limit("dumped", rate="1/h"))
    def speaks(word):
        current_step().emit(word)
        current_step().save_progress((word, Decimal(1)))
        return Decimal("1.10")

    @workflow
    def rich(ctx, nothing):
        news, hook = ctx.subscribe("news"), ctx.webhook()
        approval = ctx.request_approval("Go?", details=None, users=voters, exclude=excluded, quorum=2)
        ctx.set_event("nothing", None)
        results = [nothing, ctx.step(speaks, "first"), ctx.wait_for_signal("rewound"), ctx.step(speaks, "second")]
        ctx.wait_until(Mark, row_pk, Q(key="paid"))
        results += [news.wait(), news.wait(), hook.wait(), bool(approval.wait()), ctx.wait_for_signal("kept")]
        return repr(results)

    workflow(name="hourly", cron="@hourly")(lambda ctx: None)
    start(rich, None, run_id="rich", subject=[row, ann], deadline="1 week", labels={"customer": 7})
    durable_api.pause(queue="unused", by=ann, reason="why")
    start("awaits", "later", run_id="waiting")
    schedule("timed", "quick", every="1 day")
    start("quick", run_id="ended")
    durable.drain()
    durable_api.rewind("ended", 1)
    signal("rewound", (1, 2), idempotency_key="once"), durable.drain()
    durable_api.rewind("rich", "rewound"), durable.drain()
    signal("kept", None)
    durable_api.broadcast("news"), durable_api.broadcast("unheard"), durable.drain()
    # Pruning takes the newest ids away, and a load starts again from the highest that is left.
    durable_api.broadcast("news", "pruned"), durable.drain()
    Broadcast.objects.exclude(topic="unheard").delete()
    durable_api.decide(Approval.objects.get().pk, ann, approved=True)
    webhook_store.deliver_once(["delivery"], lambda: None)
    past_tokens.keep("waiting", Checkpoint.unscoped.filter(run="waiting"))
    WorkerProcess(concurrency=1, poll_interval=1).register()
    files.folder(), StoredFile.objects.create(reference="a file")
    HourlyCount.objects.create(**{each.name: 1 for each in HourlyCount._meta.concrete_fields})

    def finish():
        assert signal("rewound", idempotency_key="once").duplicate
        assert (get_event("rich", "nothing", "unset"), read_stream("rich")[0].data) == (None, "first")
        durable_api.broadcast("news", "afterwards")
        assert post(Webhook.objects.get().url, b'"called"').status_code == 202
        durable_api.decide(Approval.objects.get().pk, bob, approved=True)
        row.key = "paid"
        row.save(), signal("later")
        durable.advance(timedelta(days=1))

    return finish


@pytest.mark.parametrize("format", ["json", "jsonl", "xml"])
@pytest.mark.django_db(transaction=True, databases=["default", "other"])
def test_every_table_survives_whole_and_every_run_finishes(everything, settings, tmp_path, format):
    before = tables("default")
    assert [table for table, rows in before.items() if not rows] == [], "Give the fixture a row for each new table."
    dump = tmp_path / f"dump.{format}"
    call_command("dumpdata", "django_durable", format=format, output=dump, verbosity=0)
    call_command("loaddata", dump, database="other", verbosity=0)
    if format == "xml":
        # Django writes None to XML without asking the field, so JSON's null loads as NULL. Both are read as None.
        before = {
            table: [tuple(None if each == "null" else each for each in row) for row in rows]
            for table, rows in before.items()
        }
    assert tables("other") == before

    settings.DURABLE = {**settings.DURABLE, "DATABASE": "other"}
    everything()
    assert not Run.objects.unfinished().exists()
    assert get_run("rich").result == repr(
        [None, Decimal("1.10"), (1, 2), Decimal("1.10"), None, "pruned", "called", True, None]
    )
    assert [chunk.data for chunk in read_stream("rich")] == ["first", "second"]
    assert Run.objects.filter(pk__startswith="timed@").count() == 1
    unread = BufferedSignal.objects.filter(run="rich")
    assert [each.payload for each in unread] == ["afterwards"]


@pytest.mark.django_db(transaction=True)
def test_a_dump_loads_into_sqlite_unchanged_whichever_database_it_is_from(everything, spawn, tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    call_command("dumpdata", "django_durable", output=first, verbosity=0)
    script = f"""
from django.core.management import call_command
call_command("migrate", "django_durable", verbosity=0), call_command("loaddata", {str(first)!r})
call_command("dumpdata", "django_durable", output={str(second)!r})"""
    sqlite = {"env": {"DATABASE_URL": ""}, "database": {"NAME": str(tmp_path / "db.sqlite3")}}
    assert spawn("shell", "--no-imports", "-c", script, **sqlite).wait() == 0
    assert sorted(json.loads(second.read_text()), key=str) == sorted(json.loads(first.read_text()), key=str)


@pytest.mark.parametrize("model", MODELS)
def test_every_model_keeps_to_our_database(model):
    assert isinstance(model._default_manager.all(), PinnedQuerySet)
