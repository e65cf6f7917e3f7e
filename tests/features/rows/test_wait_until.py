"""Waiting for a row."""

import asyncio
import io
import uuid

import pytest
from django.core.checks import run_checks
from django.core.management import call_command
from django.db import connection, models, transaction
from django.db.models import Q
from django.db.models.expressions import RawSQL
from django.test.utils import CaptureQueriesContext, isolate_apps

from django_durable import cancel, get_run, retry, rewind, signal, start, tick, workflow
from django_durable.features.monitoring import api as monitoring_api
from django_durable.features.monitoring import code_check
from django_durable.features.rows.store import saved_token
from django_durable.models import BufferedSignal, SignalWaiter
from tests.app.models import Mark
from tests.helpers.shorthand import job

PAID = Q(key="paid")


@pytest.fixture
def watched(settings):
    settings.DURABLE = {**settings.DURABLE, "WATCH": ["app.Mark"]}


@pytest.fixture
def row(db):
    return Mark.objects.create(key="new")


def save(row, key):
    row.key = key
    row.save()


def plain(ctx, pk):
    ctx.wait_until(Mark, pk, PAID, timeout="90m", recheck="1h")


def branched(ctx, pk):
    ctx.race({"row": lambda: plain(ctx, pk), "signal": lambda: ctx.wait_for_signal(ctx.run_id)})


async def awaiting(ctx, pk):
    await asyncio.gather(ctx.wait_until(Mark, pk, PAID, timeout="90m", recheck="1h"), ctx.now())


every_way = pytest.mark.parametrize("fn", [plain, branched, awaiting])


@every_way
def test_a_save_wakes_every_run_that_waits_for_the_row_and_takes_one_position(durable, watched, row, fn):
    runs = [job(fn, row.pk), start("job", str(row.pk))]
    durable.advance("61m")
    save(row, "nearly")
    assert durable.drain() == 2
    save(Mark.objects.create(), "paid")
    assert durable.drain() == 0
    assert [problem for _, problem in code_check.check()] == [None, None]
    save(row, "paid")
    for run in runs:
        assert run.wait().status == "completed"
        assert run.checkpoints.filter(kind="until").count() == 1
    assert not (SignalWaiter.objects.exists() or BufferedSignal.objects.exists())


@every_way
@pytest.mark.parametrize(("changed_after", "noticed_after"), [("1m", "59m"), ("70m", "20m")])
def test_an_update_is_noticed_at_the_next_recheck_and_at_the_deadline(durable, row, fn, changed_after, noticed_after):
    run = job(fn, row.pk)
    durable.advance(changed_after)
    Mark.objects.update(key="paid")
    assert durable.drain() == 0
    durable.advance(noticed_after)
    assert get_run(run.id).status == "completed"


@every_way
def test_it_times_out_and_a_retry_waits_again(durable, watched, row, fn):
    run = job(fn, row.pk)
    durable.advance("90m")
    assert get_run(run.id).error.startswith(f"SignalTimeoutError: Nothing arrived for 'app.Mark {row.pk}'")
    assert retry(run.id)
    durable.advance("89m")
    save(row, "paid")
    assert run.wait().status == "completed"


@every_way
def test_a_row_that_is_gone_raises_the_models_error(durable, watched, row, fn):
    run = job(fn, pk := row.pk)
    durable.drain()
    row.delete()
    assert run.wait().error.startswith(f"DoesNotExist: app.Mark {pk} does not exist.")
    assert monitoring_api.stats()["open_failures"] == 1
    Mark.objects.create(pk=pk, key="paid")
    assert retry(run.id)
    assert run.wait().status == "completed"


def test_a_replay_does_not_look_again_but_a_rewind_does(durable, row):
    def twice(ctx):
        plain(ctx, row.pk)
        try:
            plain(ctx, 0)
        except Mark.DoesNotExist:
            return ctx.wait_for_signal("t")

    save(row, "paid")
    run = job(twice)
    durable.drain()
    save(row, "refunded"), Mark.objects.create(pk=0, key="paid"), signal("t", "went on")
    assert run.wait().result == "went on"
    rewind(run.id, 1)
    durable.drain()
    assert run.checkpoints.get().status == "waiting"


def test_a_cancelled_wait_stops_watching(durable, watched, row):
    loser, cancelled = job(branched, row.pk), start(workflow(plain), row.pk)
    durable.drain()
    signal(loser.id), cancel(cancelled.id, compensate=True)
    durable.drain()
    save(row, "paid")
    assert durable.drain() == 0
    assert [get_run(run.id).status for run in (loser, cancelled)] == ["completed", "cancelled"]
    assert not (SignalWaiter.objects.exists() or BufferedSignal.objects.exists())


@pytest.mark.django_db(transaction=True)
def test_a_save_costs_nothing_unless_watched_and_then_one_statement(settings, row):
    def statements(fn):
        with CaptureQueriesContext(connection) as seen:
            fn()
        return len(seen)

    job(plain, row.pk), tick()
    assert statements(row.save) == 1
    settings.DURABLE = {**settings.DURABLE, "WATCH": ["app.Mark"]}
    assert (statements(row.save), statements(Mark.objects.create)) == (2, 1)
    assert tick() == 1
    with transaction.atomic():
        save(row, "paid")
        transaction.set_rollback(True)
    assert tick() == 0


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
def test_a_save_in_another_database_is_reported_once_it_has_committed(watched):
    row = Mark.objects.using("other").create()
    with transaction.atomic("other"):
        row.save()
        assert not BufferedSignal.objects.exists()
    assert BufferedSignal.objects.count() == 1


@isolate_apps("tests.app")
def test_a_row_is_known_through_proxies_subclasses_and_spellings_of_its_key():
    class Order(models.Model):  # noqa: DJ008
        id = models.UUIDField(primary_key=True)

        class Meta:
            app_label = "app"

    class Proxy(Order):  # noqa: DJ008
        class Meta:
            app_label, proxy = "app", True

    class Express(Order):  # noqa: DJ008
        class Meta:
            app_label = "app"

    key = uuid.uuid4()
    assert saved_token(Order, key) == saved_token(Proxy, key.hex) == saved_token(Express, str(key).upper())
    assert saved_token(Order, key) != saved_token(Order, uuid.uuid4())


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("app.Mark", 1, PAID), {}, "is not a model"),
        ((Mark, None, PAID), {}, "is not a primary key"),
        ((Mark, "seven", PAID), {}, "Correct the key"),
        ((Mark, 1, {"key": "paid"}), {}, "Pass a Q"),
        ((Mark, 1, Q(status="paid")), {}, "Cannot resolve keyword 'status'"),
        ((Mark, 1, PAID), {"recheck": "1ms"}, "100 ms or more"),
    ],
)
def test_bad_arguments_take_no_position(durable, arguments, options, words):
    run = job(lambda ctx: ctx.wait_until(*arguments, **options)).wait()
    assert run.error.startswith("ConfigError")
    assert words in run.error
    assert not run.checkpoints.exists()


@pytest.mark.django_db(transaction=True)
def test_a_query_that_the_database_refuses_blocks_the_run(row):
    run = job(lambda ctx: ctx.wait_until(Mark, row.pk, Q(key=RawSQL("no_such_column", [])), recheck="1h"))
    tick()
    assert (get_run(run.id).status, "no_such_column" in get_run(run.id).error) == ("blocked", True)


@pytest.mark.parametrize("value", [["app.Nothing"], ["Mark"], "app.Mark"])
def test_a_bad_setting_is_a_failed_check(settings, value):
    settings.DURABLE = {"WATCH": value}
    assert ["WATCH" in each.msg for each in run_checks(tags=["durable"])] == [True]


def test_the_admin_and_the_command_say_what_it_waits_for(durable, row, admin_client):
    run, out = job(plain, row.pk), io.StringIO()
    durable.drain()
    call_command("durable", "show", run.id, stdout=out)
    for text in (out.getvalue(), admin_client.get(f"/admin/django_durable/run/{run.id}/change/").text):
        assert f"Waits for app.Mark {row.pk} to match, until" in text
    row.delete()
    durable.advance("1h")
    assert "does not exist" in admin_client.get(f"/admin/django_durable/run/{run.id}/change/").text
