"""`manage.py durable retry`, `rewind`, `cancel` and `forget`, for one run and for many."""

import io
import json
import shlex
from contextlib import suppress
from functools import partial

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_durable import get_run, signal, start, step, tick, workflow
from django_durable.features.repairs import bulk, plans
from django_durable.models import Checkpoint, Run, SetAside
from tests.app.flows.worker import mark
from tests.app.models import Mark
from tests.helpers.processes import eventually, open_transaction
from tests.helpers.shorthand import marks


@pytest.fixture
def run_it(capsys, monkeypatch):
    def call(line, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        call_command("durable", *shlex.split(line))
        output, call.errors = capsys.readouterr()
        return json.loads(output) if "--json" in line else output

    return call


@pytest.fixture
def down():
    down = {"mail", "bank"}

    def use(service):
        if service in down:
            raise ConnectionError(f"{service} is down")

    @workflow
    def order(ctx, service):
        ctx.step(step(name="charge" if service == "bank" else "send")(use), service)

    @workflow
    def locked(ctx):
        try:
            ctx.step(step(name="send")(use), "mail")
        finally:
            ctx.step(step(name="refund")(mark), "refund")

    return down


@pytest.mark.parametrize(
    ("selection", "selected"),
    [
        ("--workflow order", "bank mail old"),
        ("--failed-at send", "locked mail old"),
        ("--failed-at refund", ""),
        ("--failed-at send --since 1h --workflow order", "mail"),
        ("--error 'bank is down'", "bank"),
        ("--status Completed", "fine"),
    ],
)
def test_a_selection_is_narrowed_and_a_dry_run_changes_nothing(durable, run_it, down, selection, selected):
    start("order", "mail", run_id="old")
    durable.advance("2h")
    start("locked", run_id="locked"), [start("order", each, run_id=each) for each in ("mail", "bank", "fine")]
    durable.drain()
    before, expected = list(Run.objects.values()), set(selected.split())
    dry = run_it(f"retry {selection} --force --dry-run --json")
    assert (dry["selected"], list(Run.objects.values())) == (len(expected), before)
    assert run_it(f"retry {selection} --force --noinput --json") == {**dry, "dry_run": False}
    assert set(Run.objects.filter(status="pending").values_list("pk", flat=True)) == expected - {"fine"}


@pytest.mark.parametrize("which", ["r", "--workflow locked"])
def test_the_steps_that_force_would_set_aside_are_named_and_it_asks_first(durable, run_it, down, which):
    run = start("locked", run_id="r").wait()
    down.clear()
    assert "Steps followed the failure (refund)" in (said := run_it(f"retry {which}")) and "rewind" in said
    for typed in ("", "no\n"):
        with suppress(CommandError):
            run_it(f"retry {which} --force", typed)
    assert get_run("r").status == "failed"
    run_it(f"retry {which} --as-is")
    assert (get_run("r").status, run.wait().status) == ("pending", "failed")
    assert "Set aside: refund." in run_it(f"retry {which} --force", " Yes\r\n")
    assert "may have been a refund: refund" in run_it.errors and run.wait().status == "completed"


def test_a_retry_that_may_not_help_says_so(durable, run_it, down, redeploy):
    parent = workflow(name="parent")(lambda ctx: ctx.start_child("order", "mail").wait())
    start(parent, run_id="r").wait()
    assert "Children among them: 1." in run_it("retry --failed-at send --dry-run")
    redeploy(parent), workflow(name="parent")(lambda ctx: "changed")
    assert "Run r will continue" in run_it("retry r") and get_run("r").wait().status == "blocked"
    assert "rewind to the checkpoint where it differs" in run_it("retry r")
    run_it("rewind r --to 1")
    assert get_run("r").wait().result == "changed"


def test_one_run_is_rewound_shown_and_checked(durable, run_it):
    signal("t", "heard")
    start("awaits", "t", run_id="r").wait()
    assert "has nothing to retry" in run_it("retry r")
    assert "would go again" in run_it("rewind r --to t --dry-run") and get_run("r").status == "completed"
    assert run_it("rewind r --to 1") == "Run r will go again from 1.\n"
    assert "Set aside by a rewind" in (shown := run_it("show r")) and "offered again" in shown
    assert [(each["result"], each["offered"]) for each in run_it("show r --json")["set_aside"]] == [("heard", True)]
    assert run_it("check") == "1 checked, 0 would block.\n"
    durable.drain(), run_it("rewind r --to t --no-redeliver"), durable.drain()
    assert "would be cancelled" in run_it("cancel r --dry-run") and get_run("r").status == "suspended"
    assert run_it("cancel --workflow awaits") == "1 run selected, 1 cancelled.\n" and get_run("r").has_ended


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("retry", "either one run's id, or a selection"),
        ("cancel r --status pending", "either one run's id, or a selection"),
        ("cancel --workflow ''", "is empty"),
        ("cancel --error ' '", "is empty"),
        ("cancel --since 2", "no unit"),
        ("rewind r --to ²", "no checkpoint named '²'"),
        ("rewind nobody --to 1", "no run 'nobody'"),
        ("forget Mark 1", "no model 'Mark'"),
        ("forget app.Mark one", "not a primary key"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(durable, run_it, line, message):
    start("quick", run_id="r")
    with pytest.raises(CommandError, match=message):
        run_it(line)
    assert (get_run("r").status, get_run("r").rewind_state) == ("pending", None)


def test_an_interrupted_rewind_that_is_run_again_rewinds_no_run_twice(durable, run_it, monkeypatch):
    for each in "abcde":
        start("quick", each, run_id=each)
    durable.drain()
    rewind, line = plans.apply, "rewind --workflow quick --to mark_once"

    def interrupted(run_id, *args, **options):
        plan = rewind(run_id, *args, **options)
        if run_id == "c":
            raise KeyboardInterrupt
        return plan

    with monkeypatch.context() as patch, pytest.raises(CommandError, match="same command again"):
        patch.setattr(plans, "apply", interrupted)
        run_it(line)
    durable.drain()
    assert "5 runs selected, 3 rewound" in (said := run_it(line)) and "2 skipped" in said and "--label" in said
    durable.drain()
    assert sorted(marks()) == sorted("abcde" * 2)
    assert run_it(f"{line} --label again --json")["rewound"] == 5


def test_a_rewind_of_a_whole_family_does_not_revive_the_children_that_it_has_closed(durable, run_it):
    start(workflow(name="parent")(lambda ctx: ctx.start_child("quick").wait())).wait()
    assert run_it("rewind --status completed --to 1 --json")["rewound"] == 1
    durable.drain()
    assert marks() == ["quick"] * 2


def test_a_run_that_no_longer_matches_when_its_turn_comes_is_left(durable):
    run = start("awaits", "t")
    durable.drain()
    progress = bulk.rewind_all(bulk.select(status="suspended"), 1, batch="b")
    assert next(progress) == (0, 1, [])
    signal("t"), durable.drain()
    assert "has changed" in next(progress).outcomes[0].refusal and not SetAside.objects.of(get_run(run.id))


def copies_of(run, count, name="copy"):
    (row,) = Run.objects.filter(pk=run.id).values()
    checkpoints = [{**each, "id": None} for each in run.checkpoints.values()]
    Run.objects.bulk_create(Run(**{**row, "id": f"{name} {number}"}) for number in range(count))
    Checkpoint.objects.bulk_create(
        Checkpoint(**{**each, "run_id": f"{name} {number}"}) for number in range(count) for each in checkpoints
    )


def test_many_runs_that_failed_for_one_cause_are_retried_in_batches_with_progress(durable, run_it, down):
    copies_of(start("order", "mail").wait(), 999)
    with CaptureQueriesContext(connection) as queries:
        assert run_it("retry --failed-at send") == "1,000 runs selected, 1,000 retried.\n"
    assert len(queries) < 200 and "500/1,000" in run_it.errors
    assert Run.objects.filter(status="pending").count() == Checkpoint.objects.filter(status="retrying").count() == 1000


@pytest.mark.parametrize("before", [0, 300])
def test_so_they_are_when_the_statistics_are_from_before_the_failures(postgres_only, durable, run_it, down, before):
    if before:
        copies_of(start("quick").wait(), before, "earlier")
    # A run that is gone leaves pages, and PostgreSQL trusts an analysis only of a table that has some.
    start("order", "mail").wait().delete()
    connection.cursor().execute("ANALYZE durable_runs, durable_checkpoints")
    copies_of(start("order", "mail").wait(), 499)
    assert rows_read(partial(run_it, "retry --failed-at send")) < 500 * 200
    assert Run.objects.filter(status="pending").count() == 500


def rows_read(call):
    read = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE starts_with(relname, 'durable_')"
    with connection.cursor() as cursor:
        cursor.execute(read)
        (before,) = cursor.fetchone()
        call()
        cursor.execute(read)
        return cursor.fetchone()[0] - before


def test_so_they_are_beside_a_worker_and_a_transaction_that_holds_one(postgres_only, transactional_db, worker):
    run = start("fails_until_marked")
    tick()
    copies_of(get_run(run.id), 149)
    worker(), mark("mended")
    progress = bulk.retry_all(bulk.select(failed_at="needs_mark"))
    with open_transaction(lambda: list(Run.objects.filter(pk="copy 99").locked())):
        assert [next(progress).done for _ in range(2)] == [0, 100]
        eventually(lambda: Run.objects.filter(status="completed").count() == 100)
    assert next(progress).done == 150
    eventually(lambda: not Run.objects.exclude(status="completed").exists())


def test_forget_asks_first_and_needs_no_object(durable, run_it):
    person = Mark.objects.create(key="person")
    start("quick", subject=person)
    line = f"forget app.mark {person.pk}"
    person.delete()
    assert "Would delete 1 run about" in run_it(f"{line} --dry-run")
    with pytest.raises(CommandError, match="Nothing was deleted"):
        run_it(line)
    assert Run.objects.exists() and run_it(line, "y\n") == "Deleted 1 run.\n" and not Run.objects.exists()
