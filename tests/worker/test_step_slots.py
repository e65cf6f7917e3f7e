"""A worker has more passes in flight than `--concurrency`, and never more steps or connections."""

import asyncio
import threading
import time
from contextlib import suppress
from functools import partial

import pytest
from django.core.management import CommandError, call_command

from django_durable import Limit, cancel, get_run, rewind, signal, start, step, workflow
from django_durable.engine.runner import Runner
from django_durable.features.limits.models import LimitTicket
from django_durable.features.repairs import hooks as repair_hooks
from django_durable.models import Run
from django_durable.signals import waiters
from django_durable.waiting import Wakeup
from django_durable.worker import pass_connections, writer
from django_durable.worker.capacity import Capacity
from django_durable.worker.connection_pool import PooledConnection
from django_durable.worker.main import WorkerProcess
from tests.helpers.processes import PATIENCE, eventually
from tests.worker.helpers import all_complete, running

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def all_steps_count_as_quick(monkeypatch):
    note_hold = Capacity.note_hold
    monkeypatch.setattr(Capacity, "note_hold", lambda self, seconds: note_hold(self, 0))


class Hogs:
    """Steps that hold their slots until they are released, one by one or all together."""

    def __init__(self):
        self.begun, self._permits = [], threading.Semaphore(0)

    def step(self, name):
        self.begun.append(name)
        assert self._permits.acquire(timeout=PATIENCE)

    def release(self, count=10_000):
        self._permits.release(count)


@pytest.fixture
def hogs():
    made = Hogs()
    yield made
    made.release()


@pytest.mark.usefixtures("all_steps_count_as_quick")
def test_steps_and_connections_keep_their_bound_while_passes_exceed_it(monkeypatch):
    at_work, most, connect = set(), {"steps": 0, "connections": 0, "passes": 0}, PooledConnection.init_connection_state

    def note(name, number):
        most[name] = max(most[name], number)

    def count_connections(self):
        connect(self)
        if self.worker_pool:
            note("connections", self.worker_pool._held("default"))

    def work(queries=False):
        at_work.add(token := object())
        note("steps", len(at_work)), note("passes", len(made[0]._passes))
        Run.objects.exists() if queries else time.sleep(0.001)
        at_work.remove(token)

    timed = step(timeout="1m")(lambda: work())

    @workflow
    def mixed(ctx, kind: int):
        ctx.step(work), ctx.step(timed)
        if kind == 0:
            ctx.parallel([partial(ctx.step, work, each == 0) for each in range(4)])
        elif kind < 3:
            # A step's query, or one of the engine's.
            ctx.step(work, True) if kind == 1 else ctx.set_event("key", 1)
        ctx.step(work)

    @workflow
    async def awaited(ctx):
        await ctx.step(work), await ctx.step(work)

    monkeypatch.setattr(PooledConnection, "init_connection_state", count_connections)
    # On a slow machine, a query of the engine would wait long enough to get the documented extra connection.
    monkeypatch.setattr(pass_connections, "_ENGINE_SECONDS", PATIENCE)
    for number in range(120):
        start(mixed, number % 12), start(awaited)
    made = [WorkerProcess(concurrency=3, poll_interval=1, once=True)]
    made[0].run()
    all_complete()
    assert most["steps"] == 3 and 0 < most["connections"] <= 3 and most["passes"] > 6


@pytest.mark.usefixtures("all_steps_count_as_quick")
def test_runs_that_slow_steps_crowd_out_keep_their_place_and_go_to_another_worker():
    slow, release = [], threading.Event()

    def hang_if_first(number):
        if number >= 100 and len(slow) < 2:
            slow.append(number)
            release.wait(PATIENCE)

    job = workflow(name="job")(lambda ctx, number: (ctx.step(abs, 1), ctx.step(hang_if_first, number))[0])
    runs = [start(job, number) for number in range(140)]
    with running(2) as crowded:
        eventually(lambda: len(slow) == 2 and len(crowded._passes) == 2)
        left = {run.id: run.due_at for run in Run.objects.filter(status="pending", claimed_at__isnull=False)}
        assert left and left == {run.id: run.due_at for run in runs if run.id in left}
        with running(2):
            eventually(lambda: Run.objects.filter(status="completed").count() == 138)
        assert [get_run(runs[number].id).status for number in slow] == ["running"] * 2
        release.set()
        all_complete()


def test_with_a_concurrency_of_one_runs_do_not_interleave():
    seen = []
    job = workflow(name="job")(lambda ctx, number: [ctx.step(seen.append, number) for _ in range(3)])
    for number in range(60):
        start(job, number)
    WorkerProcess(concurrency=1, poll_interval=1, once=True).run()
    assert seen == sorted(list(range(60)) * 3)


def test_slow_steps_leave_room_for_one_run_a_slot():
    capacity = Capacity(8, 512)

    def room_after(steps, seconds):
        for _ in range(steps):
            capacity.note_hold(seconds)
        return capacity.room(0, 8)

    assert [room_after(0, 0), room_after(100, 0.0001), room_after(1, 1)] == [8, 192, 8]


def test_a_query_under_a_lock_that_every_step_waits_for_is_no_deadlock(monkeypatch):
    """A log handler that writes to the database holds such a lock."""
    monkeypatch.setattr(pass_connections, "_DEADLOCK_SECONDS", 0.5)
    all_there, lock = threading.Barrier(3), threading.Lock()

    def log_in_step():
        all_there.wait(PATIENCE)
        assert lock.acquire(timeout=PATIENCE / 3)
        lock.release()

    @workflow
    def logs(ctx):
        with lock, ctx.unguarded():
            all_there.wait(PATIENCE)
            Run.objects.exists()

    hog = workflow(name="hog")(lambda ctx: ctx.step(step(retries=0)(log_in_step)))
    runs = [start(logs), start(hog), start(hog)]
    WorkerProcess(concurrency=2, poll_interval=1, once=True).run()
    assert [get_run(run.id).status for run in runs] == ["completed"] * 3


@pytest.mark.parametrize(("module", "query"), [(repair_hooks, "SetAsideSignals"), (waiters, "positions_parked")])
def test_a_pass_makes_its_first_queries_under_no_lock_that_other_passes_need(monkeypatch, module, query):
    """It may have to wait for a connection there, and those who have the connections would then wait for it."""
    both_there, real = threading.Barrier(2), getattr(module, query)

    def meet(run_id):
        with suppress(threading.BrokenBarrierError):
            both_there.wait(PATIENCE / 6)
        return real(run_id)

    racer = workflow(name="racer")(lambda ctx: ctx.race({"go": partial(ctx.wait_for_signal, ctx.run_id)}))
    runs = [start(racer), start(racer)]
    WorkerProcess(concurrency=2, poll_interval=1, once=True).run()
    for run in runs:
        rewind(run.id, to=1)
    WorkerProcess(concurrency=2, poll_interval=1, once=True).run()
    for run in runs:
        signal(run.id)
    monkeypatch.setattr(module, query, meet)
    with running(2):
        all_complete()
    assert not both_there.broken


@pytest.mark.parametrize("steps_before", [0, 40])
def test_a_run_needs_no_slot_to_take_a_signal_fire_a_timer_or_end(hogs, steps_before):
    @workflow
    def waits(ctx):
        for number in range(steps_before):
            ctx.step(abs, number)
        ctx.wait_for_signal("go")
        ctx.sleep("10ms")
        return ctx.patched("new"), ctx.race({"again": partial(ctx.wait_for_signal, "again")})[0]

    run = start(waits)
    hog = workflow(name="hog")(lambda ctx: ctx.step(hogs.step, ctx.run_id))
    with running(2):
        eventually(lambda: get_run(run.id).status == "suspended")
        # Some of these are handed back, and are ahead of the run in the queue.
        for _ in range(6):
            start(hog)
        eventually(lambda: len(hogs.begun) == 2)
        signal("go"), signal("again")
        assert run.wait("45s").result == [True, "again"]
        assert len(hogs.begun) == 2
        hogs.release()
        all_complete()


def test_a_signal_is_taken_while_steps_hold_every_connection(hogs):
    racer = workflow(name="racer")(lambda ctx: ctx.race({"go": partial(ctx.wait_for_signal, "go")})[0])
    hog = workflow(name="hog")(lambda ctx: ctx.step(lambda: hogs.step(Run.objects.count())))
    with running(2) as worker:
        start(hog), start(hog)
        eventually(lambda: len(hogs.begun) == 2)
        run = start(racer)
        signal("go")
        assert (run.wait("45s").result, worker.capacity.steps.used) == ("go", 2)
        hogs.release()


def test_an_undo_step_starts_however_long_the_replay_took(monkeypatch):
    undone = []
    job = workflow(name="job")(lambda ctx: (ctx.compensate(undone.append, 1), ctx.wait_for_signal("never")))
    monkeypatch.setattr(writer, "_TRUSTED_SECONDS", 0)
    with running(2):
        run = start(job)
        eventually(lambda: get_run(run.id).status == "suspended")
        cancel(run.id)
        assert (run.wait("45s").status, undone) == ("cancelled", [1])


def test_a_race_with_more_steps_than_slots_waits_for_its_losers_without_spinning(hogs, monkeypatch):
    waits, wait = [], Wakeup.wait
    monkeypatch.setattr(Wakeup, "wait", lambda self, seconds=None: (waits.append(seconds), wait(self, seconds))[1])

    @workflow
    def racer(ctx):
        losers = {str(each): partial(ctx.step, hogs.step, each) for each in range(3)}
        return ctx.race({"winner": partial(ctx.step, abs, 1), **losers})[0]

    with running(2):
        run = start(racer)
        eventually(lambda: run.checkpoints.filter(status="cancelled").exists())
        waits.clear()
        # Only the scheduler of branches waits for a second at a time.
        eventually(lambda: 1 in waits)
        hogs.release()
        assert run.wait("45s").result == "winner"


def test_another_run_gets_the_next_slot_that_a_runs_branches_give_up(hogs):
    wide = workflow(name="wide")(lambda ctx: ctx.parallel([partial(ctx.step, hogs.step, "wide")] * 30))
    narrow = workflow(name="narrow")(lambda ctx: ctx.step(hogs.step, "narrow"))
    with running(3) as worker:
        start(wide)
        eventually(lambda: len(hogs.begun) == 3)
        start(narrow)
        eventually(lambda: len(worker.capacity.steps.waiters) == 2)
        hogs.release(1)
        eventually(lambda: len(hogs.begun) == 4)
        hogs.release()
        all_complete()
    assert hogs.begun[:4] == ["wide", "wide", "wide", "narrow"]


def test_an_urgent_run_gets_the_next_slot_before_runs_that_have_begun(hogs):
    job = workflow(name="job")(lambda ctx, name: [ctx.step(hogs.step, name) for _ in range(3)])
    with running(2) as worker:
        start(job, "bulk"), start(job, "bulk")
        eventually(lambda: len(hogs.begun) == 2)
        start(job, "urgent", priority=5)
        eventually(lambda: worker.capacity.steps.waiters)
        hogs.release(1)
        eventually(lambda: len(hogs.begun) == 3)
        hogs.release()
        all_complete()
    assert hogs.begun[2] == "urgent"


@pytest.mark.parametrize(("concurrency", "given", "bound"), [(2, None, 128), (2, 5, 5), (1, None, 1), (1, 3, 3)])
def test_async_steps_have_a_bound_of_their_own(concurrency, given, bound):
    awaiting, most, release = set(), [0], []

    async def call_provider(number):
        awaiting.add(number)
        most[0] = max(most[0], len(awaiting))
        while not release:
            await asyncio.sleep(0.02)
        awaiting.remove(number)

    job = workflow(name="job")(lambda ctx, number: ctx.step(call_provider, number))
    for number in range(bound + 10):
        start(job, number)
    with running(concurrency, async_concurrency=given):
        eventually(lambda: len(awaiting) == bound)
        release.append(True)
        all_complete()
    assert most == [bound]


def test_an_async_concurrency_of_nothing_is_refused():
    with pytest.raises(CommandError, match="--async-concurrency 0 would run no async step"):
        call_command("durable_worker", "--once", "--async-concurrency", "0")


def test_a_run_that_finds_no_room_does_not_begin_under_its_rate(durable, monkeypatch):
    job = workflow(name="job", limit=Limit("paced", rate="1/h"))(lambda ctx: ctx.step(abs, 1))
    answers, states = iter([False]), []

    def acquire_slot(self):
        states.append(LimitTicket.objects.get().state)
        return next(answers, True)

    monkeypatch.setattr(Runner, "acquire_slot", acquire_slot)
    assert start(job).wait().result == 1
    assert states[:2] == ["admitted", "admitted"]
