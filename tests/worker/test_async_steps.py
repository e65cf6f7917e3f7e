"""An async step that is awaiting holds no step slot, thread or connection, unless it relies on its session."""

import asyncio
import threading
import time
from contextlib import suppress
from functools import partial

import pytest
from asgiref.sync import sync_to_async
from django.db import connection

from django_durable import get_run, start, step, workflow
from django_durable.engine.checks.changes import ChangeWatch
from django_durable.models import Run
from tests.app.flows.neighbours import ask
from tests.app.models import Mark
from tests.helpers.processes import eventually
from tests.worker.helpers import all_complete, running

pytestmark = pytest.mark.django_db(transaction=True)


class Provider:
    def __init__(self):
        self.calls, self.is_open = 0, False

    async def call(self):
        self.calls += 1
        while not self.is_open:
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("options", [{}, {"timeout": "40s"}, {"cancellable": True}], ids=str)
def test_awaiting_between_queries_holds_nothing(options):
    provider, threads_before = Provider(), threading.active_count()

    @step(**options)
    async def ask_provider(row: Mark):
        await Mark.objects.acreate(key="before")
        await provider.call()
        return row.key, await Mark.objects.aexists()

    @workflow
    def job(ctx, row: Mark):
        return ctx.step(ask_provider, row)

    row = Mark.objects.create(key="given")
    with running(2) as worker:
        try:
            for count in range(1, 41):
                start(job, row)
                eventually(lambda count=count: provider.calls == count)
            # The last step may go on a moment before its connection has been given back.
            eventually(lambda: (worker.capacity.steps.used, worker.capacity.connections.used) == (0, 0), patience=10)
            assert threading.active_count() < threads_before + 20
            assert start(workflow(name="sync")(lambda ctx: ctx.step(abs, -1))).wait("45s").result == 1
        finally:
            provider.is_open = True
        all_complete()
    assert [run.result for run in Run.objects.filter(workflow="job")] == [["given", True]] * 40


async def keeps_a_temporary_table(provider):
    await sync_to_async(ask)("CREATE TEMPORARY TABLE scratch AS SELECT 3 AS x")
    await provider.call()
    return await sync_to_async(ask)("SELECT x FROM scratch")


async def keeps_a_cursor(provider):
    cursor = await sync_to_async(lambda: connection.cursor())()
    await sync_to_async(cursor.execute)("SELECT 3")
    await provider.call()
    return await sync_to_async(lambda: (cursor.execute("SELECT 3") and 0) or cursor.fetchone()[0])()


async def keeps_an_iterator(provider):
    count = 0
    async for _ in Mark.objects.aiterator(chunk_size=1):
        await provider.call()
        count += 1
    return count


async def keeps_an_advisory_lock(provider):
    if connection.vendor != "postgresql":
        return await keeps_a_temporary_table(provider)
    await sync_to_async(ask)("SELECT pg_advisory_lock(7)")
    await provider.call()
    return await sync_to_async(ask)("SELECT pg_advisory_unlock(7)") and 3


@pytest.mark.parametrize("use", [keeps_a_temporary_table, keeps_a_cursor, keeps_an_iterator, keeps_an_advisory_lock])
def test_a_step_that_relies_on_its_session_keeps_it_until_it_ends(use):
    provider = Provider()
    Mark.objects.bulk_create(Mark(key=key) for key in "abc")

    async def work():
        return await use(provider)

    run = start(workflow(name="job")(lambda ctx: ctx.step(work)))
    with running(2) as worker:
        eventually(lambda: provider.calls)
        held = worker.capacity.connections.used
        provider.is_open = True
        assert (held, run.wait("45s").result) == (1, 3)
    assert worker.capacity.connections.used == 0


def test_a_steps_own_sync_calls_share_one_thread():
    local = threading.local()

    async def work(number):
        await sync_to_async(setattr)(local, "number", number)
        await asyncio.sleep(0.01)
        return await sync_to_async(getattr)(local, "number")

    job = workflow(name="job")(lambda ctx, number: ctx.step(work, number))
    runs = [start(job, number) for number in range(20)]
    with running(2):
        all_complete()
    assert [get_run(run.id).result for run in runs] == list(range(20))


def test_threads_that_steps_ask_for_share_the_workers_connections():
    at_once, most = set(), [0]

    def query(number):
        Mark.objects.exists()
        at_once.add(number)
        most[0] = max(most[0], len(at_once))
        time.sleep(0.02)
        at_once.remove(number)

    async def work(number):
        await asyncio.to_thread(query, number)

    job = workflow(name="job")(lambda ctx: ctx.parallel([partial(ctx.step, work, each) for each in range(20)]))
    with running(2):
        assert start(job).wait("45s").status == "completed"
    assert most[0] <= 2


def test_a_fault_of_the_engine_in_one_attempt_is_not_the_steps_and_stops_no_other(monkeypatch):
    faults = [RuntimeError("ours")]

    def fail_once(self):
        if faults:
            raise faults.pop()

    monkeypatch.setattr(ChangeWatch, "begin", fail_once)

    async def work(items):
        return len(items)

    with running(2):
        run = start(workflow(name="job")(lambda ctx: ctx.step(work, [1]))).wait("45s")
    assert (run.result, run.checkpoints.get().attempts, faults) == (1, 1, [])


def test_a_task_that_outlives_its_step_cannot_query():
    provider, left = Provider(), []

    async def later():
        await provider.call()
        await Mark.objects.acreate(key="late")

    async def work():
        left.append(asyncio.ensure_future(later()))

    with running(2), suppress(asyncio.CancelledError):
        assert start(workflow(name="job")(lambda ctx: ctx.step(work))).wait("45s").status == "completed"
        provider.is_open = True
        eventually(left[0].done)
    assert "outlived its step" in str(left[0].exception()) and not Mark.objects.exists()
