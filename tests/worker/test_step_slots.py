"""A worker has more passes in flight than `--concurrency`, and never more steps or connections."""

import threading
import time
from contextlib import suppress
from functools import partial
from math import inf

import pytest
from django_durable.worker.step_slots import StepSlots

from django_durable import Limit, get_run, rewind, signal, start, step, workflow
from django_durable.engine.runner import Runner
from django_durable.features.limits.models import LimitTicket
from django_durable.features.repairs import hooks as repair_hooks
from django_durable.models import Run
from django_durable.signals import waiters
from django_durable.worker import step_slots
from django_durable.worker.connection_pool import PooledConnection
from django_durable.worker.main import WorkerProcess
from tests.helpers.processes import PATIENCE, eventually
from tests.worker.helpers import running

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def all_steps_count_as_quick(monkeypatch):
    monkeypatch.setattr(step_slots, "_QUICK", inf)


def all_complete():
    eventually(lambda: not Run.objects.exclude(status="completed").exists())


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
        note("steps", len(at_work)), note("passes", len(made[0]._slots))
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
    for number in range(120):
        start(mixed, number % 12), start(awaited)
    made = [WorkerProcess(concurrency=3, poll_interval=1, once=True)]
    made[0].run()
    all_complete()
    assert most["steps"] == 3 and 0 < most["connections"] <= 3 and 6 < most["passes"] <= 24


def test_runs_that_slow_steps_crowd_out_keep_their_place_and_go_to_another_worker():
    slow, release = [], threading.Event()

    def hang_if_first(number):
        if number >= 100 and len(slow) < 2:
            slow.append(number)
            release.wait(PATIENCE)

    job = workflow(name="job")(lambda ctx, number: (ctx.step(abs, 1), ctx.step(hang_if_first, number))[0])
    runs = [start(job, number) for number in range(140)]
    with running(2) as crowded:
        eventually(lambda: len(slow) == 2 and len(crowded._slots) == 2)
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


def test_slow_steps_leave_no_passes_to_spare(monkeypatch):
    own = StepSlots(8, lambda: 0)

    def spare_after(steps):
        for _ in range(steps):
            own.take("claim", 0), own.leave("claim")
        return own.passes_to_spare()

    assert [spare_after(0), spare_after(8), spare_after(1000)] == [0, 8, 56]
    monkeypatch.setattr(step_slots, "_QUICK", 0)
    assert [spare_after(1), spare_after(2)] == [24, 0]


@pytest.fixture
def one_pass_to_spare(monkeypatch):
    monkeypatch.setattr(StepSlots, "passes_to_spare", lambda self: 1)


def test_a_query_under_a_lock_that_every_step_waits_for_is_no_deadlock(one_pass_to_spare):
    """A log handler that writes to the database holds such a lock."""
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


def test_a_patch_that_finds_no_room_hands_its_run_back(durable, monkeypatch):
    run = start(workflow(name="patches")(lambda ctx: ctx.patched("new")))
    rooms = [False]
    monkeypatch.setattr(Runner, "acquire_slot", lambda self, claim: not rooms or rooms.pop())
    assert (durable.advance("1s"), run.wait().result) == (2, True)


def test_a_new_async_run_that_finds_no_room_still_takes_the_patch(durable, monkeypatch):
    rooms = []

    @workflow
    async def patches(ctx):
        await ctx.step(lambda: rooms.append(False))
        return ctx.patched("new")

    monkeypatch.setattr(Runner, "acquire_slot", lambda self, claim: not rooms or rooms.pop())
    run = start(patches)
    durable.advance("1s")
    assert run.wait().result is True


@pytest.mark.parametrize(("module", "query"), [(repair_hooks, "SetAsideSignals"), (waiters, "positions_parked")])
def test_a_pass_makes_its_first_queries_under_no_lock_that_other_passes_need(monkeypatch, module, query):
    """It may have to wait for a seat there, and those who have the seats would then wait for it."""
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


@pytest.mark.parametrize("is_resumed", [False, True], ids=["wait", "history"])
def test_a_run_that_needs_a_connection_is_not_kept_behind_slow_steps(one_pass_to_spare, monkeypatch, is_resumed):
    seated, release, run_pass = [], threading.Event(), WorkerProcess._run_pass
    hog = workflow(name="hog")(lambda ctx: ctx.step(lambda: (seated.append(1), release.wait(PATIENCE))[1]))

    @workflow
    def waits(ctx):
        for number in range(40 if is_resumed else 0):
            ctx.step(abs, number)
        ctx.wait_for_signal("go")

    run = start(waits)
    if is_resumed:
        WorkerProcess(concurrency=1, poll_interval=1, once=True).run()
        signal("go")
    start(hog), start(hog)

    def after_the_hogs(self, claim, wrappers):
        if claim.run.run_id != run.id:
            return run_pass(self, claim, wrappers)
        eventually(lambda: len(seated) == 2)
        try:
            return run_pass(self, claim, wrappers)
        finally:
            left.set()

    left = threading.Event()
    monkeypatch.setattr(WorkerProcess, "_run_pass", after_the_hogs)
    with running(2):
        has_left = left.wait(PATIENCE / 3)
        release.set()
        if not is_resumed:
            signal("go")
        all_complete()
    assert has_left


def test_a_run_that_finds_no_room_does_not_begin_under_its_rate(durable, monkeypatch):
    job = workflow(name="job", limit=Limit("paced", rate="1/h"))(lambda ctx: ctx.step(abs, 1))
    answers, states = iter([False]), []

    def acquire_slot(self, claim):
        states.append(LimitTicket.objects.get().state)
        return next(answers, True)

    monkeypatch.setattr(Runner, "acquire_slot", acquire_slot)
    assert start(job).wait().result == 1
    assert states[:2] == ["admitted", "admitted"]
