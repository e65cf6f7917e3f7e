"""A step is not repeated, and the site is not disturbed, for the limits of a database, a pool or a pooler."""

from contextlib import closing

import pytest
from django.db import connection

from django_durable import bounds, checks, get_run, start, step, tick
from django_durable.db import wakeups
from django_durable.engine import pass_clock
from django_durable.engine.journal import Journal
from django_durable.models import Run
from tests.app.flows.neighbours import ask
from tests.app.models import Mark
from tests.helpers.processes import eventually, in_thread
from tests.helpers.servers import query
from tests.helpers.shorthand import job, marks
from tests.worker.helpers import running

SERIALIZABLE = {"OPTIONS": {"options": "-c default_transaction_isolation=serializable"}}


def all_ended():
    eventually(lambda: not Run.objects.unfinished().exists())
    return set(Run.objects.values_list("status", flat=True))


def test_on_sqlite_with_no_options_each_step_runs_once(sqlite_only, worker, tmp_path):
    mails = tmp_path / "mails"
    for _ in range(40):
        start("mails_and_saves", str(mails))
    worker(database={"OPTIONS": {}})
    assert (all_ended(), len(mails.read_text()), len(set(marks()))) == ({"completed"}, 40, 40)


@pytest.mark.parametrize(("name", "status"), [("idles", "failed"), ("idles_after_a_step", "completed")])
def test_only_a_step_that_itself_outlasts_idle_session_timeout_uses_an_attempt(
    postgres_only, worker, tmp_path, name, status
):
    mails = tmp_path / "mails"
    worker(database={"OPTIONS": {"options": "-c idle_session_timeout=400"}}, durable={"POLL_INTERVAL": "100ms"})
    start(name, str(mails))
    assert (all_ended(), mails.read_text()) == ({status}, "x")


def test_a_step_that_loses_its_connection_every_time_does_not_repeat_for_ever(postgres_only, transactional_db):
    calls = []

    def ends_its_session():
        calls.append(1)
        connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")

    run = job(lambda ctx: ctx.step(ends_its_session))
    while not get_run(run.pk).has_ended:
        assert len(calls) <= bounds.FREE_REPEATS
        Run.objects.update(due_at=0), tick()
    assert (get_run(run.pk).status, len(calls)) == ("failed", bounds.FREE_REPEATS + 1)


@pytest.mark.parametrize("backoff", [0, "1h"])
def test_nor_does_one_that_has_retries(postgres_only, transactional_db, monkeypatch, backoff):
    # As after a slow step, the time of the retry takes a query.
    monkeypatch.setattr(pass_clock, "_TRUSTED_SECONDS", 0)

    @step(retries=1, backoff=backoff)
    def ends_its_session():
        connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")

    run = job(lambda ctx: ctx.step(ends_its_session))
    for _ in range(bounds.FREE_REPEATS + 1):
        Run.objects.update(due_at=0), tick()
    assert [(each.status, each.attempts) for each in run.checkpoints.all()] == [("retrying", 1)]


def test_steps_wait_for_djangos_pool_and_run_once(psycopg3_only, worker, tmp_path):
    mails = tmp_path / "mails"
    for _ in range(8):
        start("holds_a_connection", str(mails))
    pooled = {"CONN_MAX_AGE": 0, "OPTIONS": {"pool": {"min_size": 2, "max_size": 2, "timeout": 0.2}}}
    # The test app has steps for qcluster, so the checks would refuse a pool.
    worker("--skip-checks", database=pooled)
    assert (all_ended(), len(mails.read_text())) == ({"completed"}, 8)


def test_through_pgbouncer_the_sites_session_keeps_its_settings_and_gets_none_of_ours(pgbouncer, worker):
    url, database = pgbouncer(pool_size=1)
    query(url, "SET statement_timeout = '42s'")
    worker(database=database, durable={"POLL_INTERVAL": "100ms"})
    start("sets_its_timeout")
    assert all_ended() == {"completed"}
    shown = "SELECT current_setting('statement_timeout'), current_setting('lock_timeout')"
    assert (query(url, shown), query(url, "SELECT pg_listening_channels()")) == ([("42s", "0")], [])


def test_a_full_pgbouncer_pool_is_not_blamed_on_the_gil(pgbouncer, worker, gate):
    url, database = pgbouncer(pool_size=1)
    process = worker(database=database, durable={"LEASE": "3s", "POLL_INTERVAL": "100ms"})
    start("gated_between_steps", gate.path)
    gate.reached()
    with closing(connection.Database.connect(url)) as site:
        site.cursor().execute("SELECT pg_sleep(3.5)")
    gate.open()
    assert all_ended() == {"completed"}
    assert "pool may be full" in process.output and "GIL" not in process.output


def test_a_server_that_defaults_to_a_stricter_isolation_level_is_a_warning(postgres_only, worker):
    assert checks.check_server() == []
    assert worker(database=SERIALIZABLE).output.count("defaults to SERIALIZABLE") == 1


@pytest.mark.parametrize(
    ("arguments", "asks"), [([], False), (["--database", "other"], False), (["--database", "default"], True)]
)
def test_a_check_asks_the_server_only_if_its_database_is_named(postgres_only, spawn, arguments, asks):
    process = spawn("check", *arguments, database=SERIALIZABLE)
    assert (process.wait(), "defaults to SERIALIZABLE" in process.output) == (0, asks)


def test_notifications_do_not_pile_up_in_the_driver(psycopg3_only, transactional_db):
    listener = wakeups.Listener(connection)
    for _ in range(3):
        connection.cursor().execute(f"NOTIFY {wakeups.CHANNEL}")
    assert listener.has_heard() and not listener.has_heard()
    assert not getattr(connection.connection, "_notifies_backlog", None)
    connection.close()


def test_a_full_disk_is_one_line_in_the_log(sqlite_only, worker):
    with connection.cursor() as cursor:
        cursor.execute("VACUUM")
        (pages,) = cursor.execute("PRAGMA page_count").fetchone()
    full = {"OPTIONS": {"init_command": f"PRAGMA max_page_count = {pages + 2}"}}
    process = worker(database=full, durable={"POLL_INTERVAL": "50ms"})
    start("returns_much", 200_000)
    process.says("cannot be recorded yet")
    assert process.output.count("The database failed") == 1 and "disk is full" in process.output
    assert "The database is back" not in process.output


def test_an_atomic_step_runs_again_if_the_network_stalls_before_its_commit(
    postgres_only, transactional_db, settings, monkeypatch
):
    settings.DURABLE = {**settings.DURABLE, "LEASE": "2s"}
    calls = []

    @step(atomic=True)
    def saves():
        calls.append(Mark.objects.create(key="saved"))

    def record_and_stall(*args, record=Journal.record_last):
        record(*args)
        if len(calls) == 1:
            # The heartbeat goes on, so the lease outlasts the session.
            sessions = f"SELECT count(*) FROM pg_stat_activity WHERE pid = {connection.connection.info.backend_pid}"
            eventually(lambda: in_thread(ask, sessions).result() == 0)

    monkeypatch.setattr(Journal, "record_last", record_and_stall)
    job(lambda ctx: ctx.step(saves))
    with running(2):
        assert all_ended() == {"completed"}
    assert (len(calls), marks()) == (2, ["saved"])
