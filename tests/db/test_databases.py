"""Databases that restart, are busy, or are not the default one."""

import sqlite3
from contextlib import closing

import pytest
from django.db import OperationalError, connection, connections, transaction

from django_durable import (
    SignalTimeoutError,
    cancel,
    decide,
    get_event,
    get_run,
    lifecycle,
    retry,
    signal_with_start,
    start,
    step,
    tick,
    update,
    workflow,
)
from django_durable.features.monitoring import api as monitoring_api
from django_durable.models import Approval, Run
from tests.app.models import Mark
from tests.helpers.processes import eventually

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

SOON = "45s"


class NothingHere:
    """A router that would send this app's queries to the wrong place."""

    def db_for_read(self, model, **hints):
        return "default"

    db_for_write = db_for_read


def test_every_query_and_commit_hook_uses_the_configured_alias(settings, admin_user):
    settings.DURABLE = {"DATABASE": "other"}
    settings.DATABASE_ROUTERS = [NothingHere()]
    ended = []

    def refuse(execute, sql, params, many, context):
        assert "durable_" not in sql.replace("django_durable", "") and "NOTIFY" not in sql
        return execute(sql, params, many, context)

    def note(run, **kwargs):
        ended.append(run.id)

    @step(atomic=True)
    def write():
        return connections["other"].in_atomic_block, connection.in_atomic_block

    @workflow
    def everything(ctx):
        ctx.set_event("atomic", ctx.step(write))
        ctx.sleep(0)
        ctx.patched("p")
        ctx.map("heavy", [None])
        ctx.start_child("heavy").wait()
        return ctx.request_approval("Go?").wait().approved, ctx.on_update("u"), ctx.wait_for_signal("t")

    lifecycle.run_ended.connect(note)
    with connection.execute_wrapper(refuse):
        run = signal_with_start(everything, run_id="r", token="t", payload=2, idempotency_key="k")
        tick()
        approval = Approval.objects.open_for(admin_user).get()
        assert approval.run == run
        decide(approval.id, admin_user, approved=True)
        update("r", "u", 1)
        tick()
        assert (run.wait(0).result, get_event("r", "atomic")) == ([True, 1, 2], [True, True])
        assert (run.checkpoints.count(), run.children.count(), retry("r")) == (10, 2, False)
        doomed = start("quick")
        with transaction.atomic(using="other"):
            cancel(doomed.id)
            assert doomed.id not in ended
        assert doomed.id in ended
        assert monitoring_api.stats()["runs"]["completed"] == 3
    assert not Run.objects.using("default").exists()


def test_worker_serves_the_configured_alias(settings, worker):
    settings.DURABLE = {"DATABASE": "other"}
    worker("--poll-interval", "1h", durable=settings.DURABLE)
    assert start("naps", "50ms").wait(SOON).status == "completed"


def test_a_step_that_leaves_a_transaction_open_fails_and_the_connection_serves_the_next(worker):
    process = worker("--concurrency", "1")
    assert start("wrecks_its_connection").wait(SOON).result == [True, True]
    assert Mark.objects.get().key == "afterwards"
    process.says("left a transaction open")


def drop_other_connections():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )


def test_dropped_connection_does_not_repeat_a_step_that_finished(postgres_only, worker, gate):
    worker("--poll-interval", "1h")
    run = start("gated", gate.path)
    gate.reached()
    drop_other_connections()
    gate.open()
    assert run.wait(SOON).status == "completed"
    assert len(gate.arrivals) == 1
    # The listener is back too, or this would wait for the poll.
    assert start("naps", "1500ms").wait(SOON).status == start("quick").wait(SOON).status == "completed"


def test_step_that_loses_its_connection_does_not_use_up_an_attempt(postgres_only, worker, gate):
    worker()
    run = start("gated_then_queries", gate.path)
    gate.reached()
    drop_other_connections()
    gate.open()
    assert (run.wait(SOON).status, run.result) == ("completed", 1)


def test_error_that_only_looks_like_the_databases_fails_the_step():
    def pretend():
        raise OperationalError("the warehouse is closed")

    @workflow
    def pretender(ctx):
        ctx.step(pretend)

    run = start(pretender)
    tick()
    assert get_run(run.id).status == "failed"


def test_workflow_cannot_catch_a_fault_of_the_engines_own_query():
    caught, faults = [], [OperationalError("disk on fire")] * 3

    def fail_to_record(execute, sql, params, many, context):
        if faults and ("INSERT INTO durable_checkpoints" if len(faults) > 1 else "INTO durable_signal_waiters") in sql:
            raise faults.pop()
        return execute(sql, params, many, context)

    @workflow
    def careful(ctx):
        try:
            return ctx.step(int, "7"), ctx.wait_for_any({"a": "a", "b": "b"}, timeout=0)
        except SignalTimeoutError:
            return 7
        except Exception as error:
            caught.append(error)

    run = start(careful)
    with connection.execute_wrapper(fail_to_record):
        assert tick() == 2
    assert (get_run(run.id).result, caught) == (7, [])


def test_worker_outlives_a_restart_of_the_server(cluster, spawn, worker, gate):
    options = {"env": {"DATABASE_URL": cluster.url()}, "database": {"NAME": "postgres"}}
    assert spawn("migrate", **options).wait() == 0
    process = worker(**options)
    assert spawn("durable", "start", "gated", f'"{gate.path}"', **options).wait() == 0
    gate.reached()
    cluster.stop("immediate")
    gate.open()
    process.says("The database failed")
    cluster.start()

    def status():
        with closing(connection.Database.connect(cluster.url())) as direct, direct.cursor() as cursor:
            cursor.execute("SELECT status FROM durable_runs")
            return cursor.fetchone()[0]

    eventually(lambda: status() == "completed")
    process.says("The database is back")
    assert len(gate.arrivals) == process.output.count("The database failed") == 1
    assert "Traceback" not in process.output


SEND_AND_START = """
from django_durable import cancel, signal, signal_with_start, start
for number in range(40):
    start("quick", f"{name}{number}")
    signal_with_start("awaits", f"{name}{number}", run_id=f"{name}{number}", token=f"{name}{number}")
    signal("unclaimed", number, idempotency_key=f"{name}{number}")
    cancel(start("naps", "1h").id)
"""


def test_busy_sqlite_on_default_settings_is_never_locked(sqlite_only, spawn, worker, tmp_path):
    plain = {"database": {"NAME": str(tmp_path / "plain.sqlite3"), "OPTIONS": {}}}
    assert spawn("migrate", **plain).wait() == 0
    workers = [worker(**plain), worker(**plain)]
    shells = [spawn("shell", "-c", f"name = {name!r}{SEND_AND_START}", **plain) for name in "ab"]
    assert [shell.wait() for shell in shells] == [0, 0]
    direct = sqlite3.connect(plain["database"]["NAME"], timeout=30)
    assert direct.execute("PRAGMA journal_mode").fetchone() == ("delete",)
    eventually(
        lambda: direct.execute("SELECT count(*) FROM durable_runs WHERE status = 'completed'").fetchall() == [(160,)]
    )
    direct.close()
    for process in (*workers, *shells):
        assert "database is locked" not in process.output.replace('fail with "database is locked"', "")
