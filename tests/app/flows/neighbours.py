"""Workflows whose steps do all that they can to upset the worker and each other."""

import asyncio
import contextvars
import ctypes
import decimal
import logging
import multiprocessing
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created
from django.dispatch import receiver
from django.utils import timezone, translation

from django_durable import StepError, current_step, signal, step, workflow
from tests.app.flows.worker import mark, pass_gate

tenant = contextvars.ContextVar("tenant", default=None)
local = threading.local()


def ask(query, alias="default"):
    with connections[alias].cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchone()[0] if cursor.description else None


if os.environ.get("TEST_ON_CONNECT"):

    @receiver(connection_created)
    def on_connect(connection, **kwargs):
        with connection.cursor() as cursor:
            cursor.execute(os.environ["TEST_ON_CONNECT"])


if os.environ.get("TEST_WRITERS_GATE"):

    @receiver(connection_created)
    def hold_the_writer(**kwargs):
        if threading.current_thread().name == "durable-writer":
            pass_gate(os.environ["TEST_WRITERS_GATE"])


def become(name):
    tenant.set(name)
    translation.activate("de")
    timezone.activate("Asia/Tokyo")
    decimal.getcontext().prec = 3


def become_in_session(name):
    if connection.vendor == "postgresql":
        from django.db.backends.postgresql.psycopg_any import sql

        # Without public, where the engine's tables are.
        ask(sql.SQL("-- a tenant\nSET search_path TO {}").format(sql.Identifier(name)))
        ask(f"SELECT set_config('app.tenant', '{name}', false)")
        ask("SET TIME ZONE 'Asia/Tokyo'")


def become_in_thread(name):
    local.tenant = threading.current_thread().tenant = connection.tenant = name
    ask("CREATE TEMPORARY TABLE scratch (x int)")
    ask("SELECT pg_advisory_lock(7)" if connection.vendor == "postgresql" else "PRAGMA cache_size = 7")


def context_seen():
    return [tenant.get(), translation.get_language(), timezone.get_current_timezone_name(), decimal.getcontext().prec]


def session_seen():
    if connection.vendor != "postgresql":
        return []
    names = ("search_path", "app.tenant", "app.site", "TimeZone")
    return [ask(f"SELECT current_setting('{name}', true)") or None for name in names]


def thread_seen():
    holders = (local, threading.current_thread(), connection)
    locks = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
    ask("CREATE TEMPORARY TABLE scratch (x int)")
    ask("DROP TABLE scratch")
    kept = ask(locks if connection.vendor == "postgresql" else "PRAGMA cache_size")
    return [*(getattr(each, "tenant", None) for each in holders), kept]


@workflow
def upsets(ctx, how: dict):
    options = step(**how["options"])
    for each in how["steps"]:
        ctx.step(options(globals()[each]), "acme")
    # The engine's own transactions, on the connection that those steps had.
    ctx.set_event("after", ctx.uuid().version)
    return ctx.step(options(session_seen))


@workflow
def looks(ctx, options: dict):
    return [ctx.step(step(**options)(each)) for each in (context_seen, session_seen, thread_seen)]


@step(timeout="200ms", retries=2, backoff=0)
def hang(how):
    ask("SELECT 1")
    ask("SELECT pg_sleep(1000)") if how == "queries" else time.sleep(1000)


@step(timeout="200ms", retries=2, backoff=0)
async def hang_async(how, gate):
    try:
        await (asyncio.to_thread(hang, "sleeps") if how == "executor" else asyncio.sleep(1e6))
    finally:
        Path(gate).touch()


@workflow
def hangs(ctx, how: str):
    ctx.step(hang, how)


@workflow
def hangs_async(ctx, given: list):
    ctx.step(hang_async, *given)


@step(timeout="2s", atomic=True)
def overrun_atomically(gate):
    mark("early")
    pass_gate(gate)
    try:
        mark("late")
    except Exception as error:
        Path(f"{gate}.refused").write_text(str(error))


@workflow
def overruns(ctx, gate: str):
    try:
        ctx.step(overrun_atomically, gate)
    except StepError:
        ctx.step(mark, "went on")


@workflow
def runs_a_program(ctx, gate: str):
    def run():
        script = f"echo $$ >> {gate}.arrivals; until [ -e {gate} ]; do sleep 0.02; done"
        subprocess.run(["sh", "-c", script], check=True)
        return current_step().attempt

    return ctx.step(run)


@workflow
def forks(ctx):
    def leave_pools():
        for _ in range(10):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply_async(time.sleep, [1000])
        return "left"

    return ctx.step(leave_pools)


@workflow
def holds_the_gil(ctx):
    def crunch():
        ctypes.PyDLL(None).sleep(2)

    ctx.step(crunch)


@workflow
def hoards(ctx):
    for _ in range(200):
        ctx.step(lambda: "x" * 1_990_000)


@workflow
def acts_then_queries(ctx, gate: str):
    def act():
        pass_gate(gate)
        ask("SELECT CAST(pg_sleep(0.05) AS text)" if connection.vendor == "postgresql" else "SELECT 1")

    ctx.step(act)


@workflow
def queries_for_long(ctx, seconds: float):
    ctx.step(ask, f"SELECT CAST(pg_sleep({seconds}) AS text)")


@workflow
def connects_after_a_gate(ctx, gate: str):
    def query():
        pass_gate(gate)
        ask("SELECT 1")

    ctx.step(query)


def query_around_gate(gate):
    ask("SELECT 1")
    pass_gate(gate)
    return ask("SELECT 2")


@workflow
def queries_in_its_own_thread(ctx, gate: str):
    def query():
        with ThreadPoolExecutor() as threads:
            return threads.submit(query_around_gate, gate).result()

    return ctx.step(query)


@workflow
def queries_in_a_helper_thread(ctx, gate: str):
    async def query():
        return await asyncio.to_thread(query_around_gate, gate)

    return ctx.step(query)


@workflow
def queries_on_a_copy(ctx, gate: str):
    def query():
        with closing(connection.copy()) as copy, copy.cursor() as cursor:
            pass_gate(gate)
            cursor.execute("SELECT 2")
            return cursor.fetchone()[0]

    return ctx.step(query)


@workflow
def logs_to_the_database(ctx, gate: str):
    def log():
        ask("SELECT 1")
        pass_gate(gate)
        logging.getLogger("django_durable").warning("Past the gate.")
        return ask("SELECT 2")

    return ctx.step(log)


@workflow
def queries_another_server(ctx, port: int):
    def query():
        copy = connection.copy()
        copy.settings_dict.update(HOST="127.0.0.1", PORT=port, NAME="postgres", USER="postgres")
        with closing(copy), copy.cursor() as cursor:
            cursor.execute("SELECT pg_sleep(3)")

    ctx.step(query)


@workflow
def locks_a_row(ctx, given: list):
    gate, is_atomic = given

    @step(atomic=is_atomic)
    @transaction.atomic
    def rename():
        ask("UPDATE app_mark SET key = key || '!'")
        pass_gate(gate)

    ctx.step(rename)


@workflow
def charges(ctx, gate: str):
    def note(what):
        mark(f"{what} {current_step().idempotency_key}")

    def charge():
        note("charge")
        pass_gate(gate)

    ctx.compensate(note, "refund")
    if os.environ.get("TEST_PATCHED") and ctx.patched("audit"):
        ctx.step(note, "audit")
    ctx.step(charge)


@workflow
def signals_its_child(ctx, gate: str):
    @step(atomic=True)
    def tell():
        assert signal("child").delivered
        pass_gate(gate)

    child = ctx.start_child("awaits", "child")
    ctx.wait_for_signal("parent")
    ctx.step(tell)
    return child.wait()


@workflow
def queries_in_time(ctx):
    ctx.step(step(timeout="2s")(ask), "SELECT CAST(pg_sleep(0.5) AS text)")


@workflow
def streams(ctx, gate: str):
    def export():
        with connection.cursor() as cursor:
            for (number,) in cursor.stream("SELECT generate_series(1, 3)"):
                if number == 1:
                    pass_gate(gate)
        return current_step().attempt

    return ctx.step(export)


@workflow
def sickens_a_cluster(ctx, gate: str):
    @step(cluster="reports")
    def fill_the_disk():
        pass_gate(gate)
        ask("DO $$ BEGIN RAISE EXCEPTION USING ERRCODE = '53100'; END $$")

    ctx.step(fill_the_disk)
