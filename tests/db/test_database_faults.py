"""Whose fault a database error is, and databases that are slow, full, silent or read-only."""

import signal
import weakref
from urllib.parse import urlsplit

import pytest
from django.db import connection, connections, transaction

from django_durable import cancel, db, get_run, start, step, tick, workflow
from django_durable.db import drivers, files
from django_durable.features.encryption.models import StoredFile
from django_durable.features.monitoring import attention
from django_durable.models import Checkpoint, Run
from django_durable.runs import claims, run_sql
from django_durable.worker import connection_pool
from tests.app.flows.neighbours import ask
from tests.app.models import Mark
from tests.helpers.markers import configure, storages_in
from tests.helpers.processes import PATIENCE, eventually, in_thread, open_transaction
from tools.postgres import Cluster
from tools.relay import Relay

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

SOON = "45s"
SHORT = {"LEASE": "2s", "POLL_INTERVAL": "100ms"}


def closed_cursor():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
    cursor.fetchone()


def cursor_of_a_closed_connection():
    cursor = connection.cursor()
    connection.close()
    cursor.execute("SELECT 1")


def closed_in_a_transaction():
    with transaction.atomic():
        connection.close()
        connection.cursor().execute("SELECT 1")


def other_database_is_down():
    down = connections["other"].copy()
    down.settings_dict.update(NAME="/nowhere/none")
    down.ensure_connection()


def over_temp_file_limit():
    with transaction.atomic():
        ask("SET LOCAL temp_file_limit = 0; SET LOCAL work_mem = 64")
        ask("SELECT count(*) FROM (SELECT x FROM generate_series(1, 200000) x ORDER BY -x) sorted")


def read_only_by_choice():
    with transaction.atomic():
        ask("SET TRANSACTION READ ONLY")
        Mark.objects.create()


def raises(state):
    return lambda: ask(f"DO $$ BEGIN RAISE EXCEPTION USING ERRCODE = '{state}'; END $$")


def run_once(fn, **options):
    calls = []

    def counted():
        calls.append(1)
        return fn()

    run = start(workflow(name="job")(lambda ctx: ctx.step(step(**options)(counted))))
    while tick() or Run.objects.filter(status="pending").update(due_at=0):
        assert len(calls) < 10
    return get_run(run.id), len(calls)


@pytest.mark.parametrize("timeout", [None, "40s"])
@pytest.mark.parametrize(
    "fn", [closed_cursor, cursor_of_a_closed_connection, closed_in_a_transaction, other_database_is_down]
)
def test_a_steps_own_error_uses_an_attempt(fn, timeout):
    run, calls = run_once(fn, timeout=timeout)
    assert (run.status, calls) == ("failed", 1)


@pytest.mark.parametrize("fn", [over_temp_file_limit, read_only_by_choice, raises("08006"), raises("57P01")])
def test_so_does_one_that_the_server_sends_on_a_sound_connection(postgres_only, fn):
    run, calls = run_once(fn)
    assert (run.status, calls) == ("failed", 1)


@pytest.mark.parametrize("state", ["40P01", "53100"])
def test_an_error_that_may_be_eithers_is_the_steps_once_it_keeps_coming(postgres_only, state):
    run, calls = run_once(raises(state))
    assert (run.status, calls, run.checkpoints.get().attempts) == ("failed", 4, 1)


def test_a_run_whose_passes_keep_being_dropped_shows_why_and_heals(postgres_only):
    sick = [True]
    run, calls = run_once(lambda: sick and ask("SELECT pg_terminate_backend(pg_backend_pid())"))
    assert (run.status, calls, run.checkpoints.count()) == ("blocked", 5, 0)
    assert "5 passes were dropped: a database fault" in run.error and run.due_at
    assert list(attention.needing_attention(Run.objects.all(), db.now())) == [run]
    sick.clear()
    Run.objects.update(due_at=0)
    tick()
    assert (run.wait(0).status, run.error) == ("completed", "")


@pytest.mark.parametrize("name", ["gated", "gated_atomic"])
def test_a_finished_step_is_kept_until_it_can_be_recorded(postgres_only, worker, gate, name):
    worker(database={"OPTIONS": {"options": "-c statement_timeout=300ms"}})
    run = start(name, gate.path)
    gate.reached()
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock' "
    with open_transaction(lambda: ask("LOCK durable_checkpoints")):
        gate.open()
        eventually(lambda: ask(waiting + "AND query_start < now() - interval '1s'"))
    assert (run.wait(SOON).status, len(gate.arrivals)) == ("completed", 1)


def test_a_write_that_arrives_late_does_not_undo_a_later_one():
    run = start("quick")
    (claim,) = claims.poll(1).claims
    row = {**claim.lease.fence(), "position": 1, "kind": "step", "name": "s", "took": 0, "wake_at": 1}
    for status, attempts in [("retrying", 2), ("retrying", 1), ("completed", 2), ("retrying", 2)]:
        run_sql.record([{**row, "status": status, "attempts": attempts}])
        assert run.checkpoints.get().attempts == 2
    assert run.checkpoints.get().status == "completed"


def test_a_write_of_several_rows_is_not_reported_as_made_unless_all_were():
    start("quick")
    (claim,) = claims.poll(1).claims
    row = {**claim.lease.fence(), "kind": "step", "name": "s", "status": "completed", "took": 0, "attempts": 1}
    assert run_sql.record([{**row, "position": 1}])
    assert not run_sql.record([{**row, "position": 1, "attempts": 0}, {**row, "position": 2}])


def test_a_slow_claim_holds_up_neither_commits_nor_heartbeats(postgres_only, worker, gate):
    worker(durable=SHORT)
    run = start("gated", gate.path)
    gate.reached()
    # Only a claim, and the end of a pass, read this table.
    with open_transaction(lambda: ask("LOCK durable_buffered_signals")):
        eventually(lambda: ask(BLOCKED))
        expiry = get_run(run.id).due_at
        eventually(lambda: get_run(run.id).due_at > expiry)
        gate.open()
        eventually(lambda: Checkpoint.objects.count() == 3)
        assert ask(BLOCKED)
    assert run.wait(SOON).status == "completed"


OURS = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
BLOCKED = f"SELECT count(*) FROM pg_locks WHERE NOT granted AND pid IN ({OURS})"


def test_a_locked_table_of_checkpoints_holds_up_no_heartbeat(postgres_only, worker, gate):
    worker(durable=SHORT)
    run = start("gated", gate.path)
    gate.reached()
    with open_transaction(lambda: ask("LOCK durable_checkpoints")):
        gate.open()
        eventually(lambda: ask(BLOCKED) > 1)
        for _ in range(2):
            expiry = get_run(run.id).due_at
            eventually(lambda expiry=expiry: get_run(run.id).due_at > expiry, patience=20)
    assert (run.wait(SOON).status, len(gate.arrivals)) == ("completed", 1)


@pytest.mark.parametrize("name", ["gated", "gated_atomic"])
def test_a_stop_does_not_wait_for_ever_for_a_run_that_is_locked(postgres_only, worker, gate, name):
    process, run = worker(durable=SHORT), start(name, gate.path)
    gate.reached()
    with open_transaction(Run.objects.filter(pk=run.id).lock_unfinished):
        process.send(signal.SIGTERM)
        gate.open()
        assert process.popen.wait(30) == 0


@pytest.fixture
def role(postgres_only):
    """The settings with which a worker connects as a role of its own."""
    name = connection.settings_dict["NAME"]
    ask(f"CREATE ROLE {name} LOGIN PASSWORD 'secret'; GRANT ALL ON ALL TABLES IN SCHEMA public TO {name}")
    ask(f"GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {name}")
    yield {"USER": name, "PASSWORD": "secret"}
    ask(f"DROP OWNED BY {name}; DROP ROLE {name}")


def test_with_too_few_connections_the_worker_warns_slows_down_and_repeats_no_step(role, worker, gate):
    ask(f"ALTER ROLE {role['USER']} CONNECTION LIMIT 10")
    runs = [start("acts_then_queries", gate.path) for _ in range(100)]
    process = worker("--concurrency", "40", database=role)
    gate.reached(40)
    gate.open()
    assert {run.wait(SOON).status for run in runs} == {"completed"}
    assert (len(gate.arrivals), process.output.count("has no more connections to give")) == (100, 1)


def test_waiting_for_a_connection_is_not_held_against_a_steps_timeout(role, worker):
    ask(f"ALTER ROLE {role['USER']} CONNECTION LIMIT 6")
    runs = [start("queries_in_time") for _ in range(20)]
    worker("--concurrency", "20", database=role)
    assert {run.wait(SOON).status for run in runs} == {"completed"}


def test_a_worker_that_a_failover_left_read_only_reconnects_and_says_so_once(role, worker):
    ask(f"ALTER ROLE {role['USER']} SET default_transaction_read_only = on")
    process = worker(database=role).says("The database failed")
    seen = set()
    eventually(lambda: seen.add(ask(f"SELECT max(pid) FROM ({OURS}) ours")) or len(seen) > 2)
    run = start("quick")
    ask(f"ALTER ROLE {role['USER']} RESET default_transaction_read_only")
    assert run.wait(SOON).status == "completed"
    process.says("The database is back")
    assert [process.output.count(each) for each in ("ERROR", "WARNING")] == [1, 1]


@pytest.fixture
def relay(postgres_only):
    settings = connection.settings_dict
    with Relay(f"postgres://{settings['USER']}@{settings['HOST']}:{settings['PORT'] or 5432}") as relay:
        relay.database = {"HOST": "127.0.0.1", "PORT": urlsplit(relay.url).port, "OPTIONS": {"sslmode": "disable"}}
        yield relay


@pytest.mark.parametrize("name", ["gated", "gated_then_queries"])
def test_a_worker_whose_connections_go_silent_says_so_and_goes_on(relay, worker, gate, name):
    process, run = worker(database=relay.database, durable=SHORT), start(name, gate.path)
    gate.reached()
    relay.silence()
    gate.open()
    process.says("has gone silent")
    assert run.wait(SOON).status == start("quick").wait(SOON).status == "completed"
    assert {each.attempts for each in run.checkpoints.all()} == {1}
    assert name != "gated" or len(gate.arrivals) == 1


@pytest.mark.parametrize("name", ["queries_in_its_own_thread", "queries_in_a_helper_thread", "queries_on_a_copy"])
def test_a_silent_connection_does_not_hang_a_step_that_opened_it(relay, worker, gate, name):
    worker(database=relay.database, durable=SHORT)
    run = start(name, gate.path)
    gate.reached()
    relay.silence()
    gate.open()
    assert (run.wait(SOON).result, run.checkpoints.get().attempts) == (2, 1)


def test_nor_a_worker_whose_log_handler_waits_on_one(relay, worker, gate):
    handlers = {"querying": {"class": "tests.app.log_handlers.QueryingHandler", "level": "WARNING"}}
    loggers = {"django_durable": {"handlers": ["querying", "console"], "level": "INFO"}}
    logs = {"version": 1, "handlers": {**handlers, "console": {"class": "logging.StreamHandler"}}, "loggers": loggers}
    worker(database=relay.database, durable={**SHORT, "LEASE": "4s"}, settings={"LOGGING": logs})
    run = start("logs_to_the_database", gate.path)
    gate.reached()
    relay.silence()
    gate.open()
    assert run.wait(SOON).result == 2


@pytest.mark.parametrize("handler", ["HangingHandler", "RaisingHandler"])
def test_nor_one_whose_log_handler_fails_on_the_workers_own_lines(relay, worker, gate, handler):
    handlers = {"console": {"class": "logging.StreamHandler"}, "own": {"class": f"tests.app.log_handlers.{handler}"}}
    loggers = {"django_durable": {"handlers": list(handlers), "level": "INFO"}}
    logs = {"version": 1, "handlers": handlers, "loggers": loggers}
    process = worker(database=relay.database, durable=SHORT, settings={"LOGGING": logs})
    run = start("gated", gate.path)
    process.says("has been in step")
    relay.silence()
    gate.open()
    process.says("The database failed")
    assert run.wait(SOON).status == start("quick").wait(SOON).status == "completed"
    process.send(signal.SIGTERM)
    assert process.wait() == 0


def test_nor_the_thread_that_deletes_unused_files(relay, worker, gate, settings, tmp_path):
    settings.STORAGES = storages_in(tmp_path)
    configure(settings, STORAGE="values")
    StoredFile.objects.create(reference=files.write("unused").reference)
    (tmp_path / "holds").write_text(gate.path)
    process = worker(
        database=relay.database, durable={**SHORT, "STORAGE": "values"}, settings={"STORAGES": settings.STORAGES}
    )
    gate.reached()
    relay.silence()
    gate.open()
    process.says("Unused files could not be deleted, and will be later")
    assert StoredFile.objects.count() == 1


@pytest.mark.parametrize("checks", [False, True])
def test_a_worker_whose_pool_is_silent_goes_on(psycopg3_only, relay, worker, gate, checks):
    options = {**relay.database["OPTIONS"], "pool": {"min_size": 8}}
    pooled = {**relay.database, "CONN_MAX_AGE": 0, "CONN_HEALTH_CHECKS": checks, "OPTIONS": options}
    worker(database=pooled, durable=SHORT, settings={"SILENCED_SYSTEM_CHECKS": ["django_durable.E008"]})
    assert start("queries_for_long", 0).wait(SOON).status == "completed"
    run = start("connects_after_a_gate", gate.path)
    gate.reached()
    relay.silence()
    gate.open()
    assert (run.wait(SOON).status, {each.attempts for each in run.checkpoints.all()}) == ("completed", {1})
    # With no check, the step's own query finds the first silent connection. It must not find the other seven too.
    assert len(gate.arrivals) <= (1 if checks else 2)


def test_a_pools_own_check_is_kept_and_wrapped_once(psycopg3_only):
    from psycopg_pool import ConnectionPool

    watched = []
    pool = ConnectionPool(open=False, check=lambda raw: watched.append(connection.being_checked is raw))
    connection_pool.ConnectionPool().watch_django_pool("default", pool)
    first = pool._check
    connection_pool.ConnectionPool().watch_django_pool("default", pool)
    with connection.Database.connect(**connection.get_connection_params()) as raw:
        pool._check_connection(raw)
    assert (watched, pool._check) == ([True], first)


def test_a_worker_whose_connections_are_silent_still_stops(relay, worker, gate):
    process = worker(database=relay.database, durable=SHORT)
    start("gated", gate.path)
    gate.reached()
    relay.silence()
    process.send(signal.SIGTERM)
    gate.open()
    assert process.wait() == 0


def test_a_long_query_is_not_taken_for_silence(postgres_only, worker):
    process = worker(durable=SHORT)
    assert start("queries_for_long", 3).wait(SOON).status == "completed"
    assert "silent" not in process.output and "fault" not in process.output


def test_nor_is_one_on_another_server(postgres_only, worker):
    with Cluster(fsync="off") as other:
        process = worker(durable=SHORT)
        assert start("queries_another_server", urlsplit(other.url()).port).wait(SOON).status == "completed"
    assert "silent" not in process.output


def test_nor_is_a_stream_that_is_read_slowly(psycopg3_only, worker, gate):
    process, run = worker(durable=SHORT), start("streams", gate.path)
    process.says("has been in step 'export' for 4 s")
    assert "silent" not in process.output
    gate.open()
    assert (run.wait(SOON).result, len(gate.arrivals)) == (1, 1)


def test_a_watched_connection_says_when_it_is_blocked_and_is_freed_when_dropped(psycopg3_only):
    raw = drivers.watched(drivers.watched(connection.Database.connect(**connection.get_connection_params())))
    raw.autocommit, calls = True, []
    raw.add_notice_handler(lambda notice: calls.append(drivers.waiting_call(alive())))
    alive = weakref.ref(raw)
    for send in (drivers.run, drivers.run, drivers.command):
        send(raw, "DO $$ BEGIN RAISE NOTICE 'Under way'; END $$")
        assert drivers.waiting_call(raw) is None
    assert None not in calls and len(set(calls)) == 3
    raw.close()
    del raw
    assert alive() is None


def test_a_step_that_runs_again_after_a_silence_does_not_wait_for_its_own_locks(relay, worker, gate):
    Mark.objects.create(key="row")
    worker(database=relay.database, durable=SHORT)
    run = start("locks_a_row", [gate.path, False])
    gate.reached()
    relay.silence()
    gate.open()
    assert (run.wait(SOON).status, Mark.objects.get().key) == ("completed", "row!")


def vanish(relay, process):
    relay.silence()
    process.kill()


def test_a_lost_commit_holds_the_runs_row_for_only_a_lease(relay, worker, gate):
    first, run = worker(database=relay.database, durable=SHORT), start("gated_atomic", gate.path)
    gate.reached()
    relay.lose_commit()
    gate.open()
    eventually(lambda: relay.lost_commits)
    vanish(relay, first)
    heir = worker(durable=SHORT)
    assert run.wait(SOON).result == heir.pid
    assert Mark.objects.get().key == f"atomic by {heir.pid}"


def test_cancel_outlasts_a_host_that_vanished_in_the_engines_transaction(relay, worker):
    first = worker(database=relay.database, durable=SHORT)
    relay.lose_commit(after=b"durable_signal_waiters (token")
    run = start("awaits_either", "t")
    eventually(lambda: relay.lost_commits)
    vanish(relay, first)
    assert in_thread(cancel, run.id).result(PATIENCE)


def test_a_takeover_frees_the_rows_that_a_vanished_hosts_atomic_step_had_locked(relay, worker, gate):
    Mark.objects.create(key="row")
    first, run = worker(database=relay.database, durable=SHORT), start("locks_a_row", [gate.path, True])
    gate.reached()
    vanish(relay, first)
    gate.open()
    worker(durable=SHORT)
    assert (run.wait(SOON).status, Mark.objects.get().key) == ("completed", "row!")
