"""Async workflows, with asyncio's own tools."""

import asyncio
import gc
import warnings
import weakref
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from datetime import timedelta
from decimal import Decimal
from functools import partial

import pytest
from asgiref.sync import sync_to_async
from django.core.management import call_command
from django.utils import timezone, translation

from django_durable import (
    AsyncContext,
    cancel,
    current_context,
    decide,
    get_run,
    retry,
    signal,
    start,
    step,
    update,
    workflow,
)
from django_durable.engine.steps import step_loop
from django_durable.models import Approval, BufferedSignal, SignalWaiter, Webhook
from tests.app.flows.worker import mark
from tests.app.models import Mark
from tests.helpers.processes import eventually
from tests.helpers.shorthand import job, marks


@pytest.fixture(autouse=True)
def unwinds_quietly(caplog):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        yield
        gc.collect()
    assert [str(each.message) for each in caught if "never awaited" in str(each.message)] == []


@pytest.mark.parametrize(("wait", "ending"), [("71h", "completed"), ("72h", "failed")])
def test_gather_and_a_durable_timeout(durable, wait, ending):
    async def provision() -> Decimal:
        return Decimal(await Mark.objects.acount())

    async def body(ctx: AsyncContext) -> Decimal:
        account, _ = await asyncio.gather(ctx.step(provision), ctx.step(mark, "welcome"))
        async with asyncio.timeout(3 * 86400):
            return account + await ctx.wait_for_signal("verified", schema=int)

    run = job(body)
    durable.advance(wait)
    signal("verified", 2)
    assert (run.wait().status, marks()) == (ending, ["welcome"])
    assert (run.result, BufferedSignal.objects.count()) == (("2", 0) if ending == "completed" else (None, 1))


def test_every_call_and_handle_is_awaited(durable, admin_user, client):
    async def body(ctx):
        began, key = await ctx.now(), await ctx.uuid()
        await ctx.set_event("key", key)
        await ctx.sleep("1h")
        await ctx.sleep_until(began + timedelta(hours=2))
        hook, approval, child = await ctx.webhook(), await ctx.request_approval("Go?"), await ctx.start_child("quick")
        assert ctx.patched("p") and current_context() is ctx and hook.url and approval.url and child.run_id
        return [
            (await approval.wait()).approved and (await approval.close()).approved,
            await ctx.wait_for_any({"hook": hook, "other": "t"}),
            await child.wait(),
            await ctx.on_update("u"),
            await ctx.map("quick", ["m"]),
            await ctx.parallel({"a": partial(ctx.step, abs, -1)}),
            await ctx.race({"slow": partial(asyncio.sleep, 60), "quick": partial(ctx.step, abs, -2)}),
        ]

    run = job(body)
    durable.advance("2h")
    call_command("durable", "check")
    decide(Approval.objects.get().pk, admin_user, approved=True), update(run.id, "u", 3)
    client.post(Webhook.objects.get().url, '"called"', content_type="application/json")
    assert run.wait().result == [True, ["hook", "called"], "quick", 3, ["m"], {"a": 1}, ["quick", 2]]


def test_the_loops_clock_moves_with_outcomes_so_that_a_deadline_holds_across_waits(durable):
    async def body(ctx):
        deadline, count = asyncio.get_running_loop().time() + 3 * 3600, 0
        with suppress(TimeoutError):
            while True:
                async with asyncio.timeout_at(deadline):
                    count += await ctx.wait_for_signal("t")
        return count, await ctx.now() - began

    began, run = timezone.now(), job(body)
    for _ in range(2):
        durable.advance("1h")
        signal("t", 1)
    durable.advance("5h")
    assert run.wait().result[0] == 2
    assert abs(run.ended_at - began - timedelta(hours=3)) < timedelta(seconds=1)


def test_locks_queues_and_as_completed_replay_alike(durable):
    async def body(ctx):
        queue, lock = asyncio.Queue(), asyncio.Lock()

        async def produce(hours):
            await asyncio.sleep(hours * 3600)
            async with lock:
                await queue.put(await ctx.step(abs, hours))
                await asyncio.sleep(2 * 3600)
            return hours

        tasks = [asyncio.create_task(produce(each)) for each in (3, 1, 2)]
        return [await each for each in asyncio.as_completed(tasks)], [await queue.get() for _ in tasks]

    run = job(body)
    durable.advance("7h")
    assert run.wait().result == [[1, 2, 3]] * 2


def test_tasks_that_are_left_are_cancelled_and_their_finally_steps_run_once(durable):
    async def body(ctx):
        async def background():
            try:
                await ctx.wait_for_signal("never")
            finally:
                await ctx.step(mark, "stopped")

        task = asyncio.create_task(background())
        await ctx.sleep("1h")
        return task.done()

    run = job(body)
    durable.advance("1h")
    assert (run.wait().result, marks(), SignalWaiter.objects.count()) == (False, ["stopped"], 0)


def test_a_wait_that_timed_out_can_be_made_again_and_loses_no_signal(durable):
    async def body(ctx):
        for tries in range(1, 9):
            with suppress(TimeoutError):
                return tries, await asyncio.wait_for(ctx.wait_for_signal("t"), 3600)

    run = job(body)
    durable.advance("150m")
    signal("t", "late")
    assert run.wait().result == [3, "late"]


def test_a_failure_in_a_task_group_can_be_retried(durable):
    broken = [True]

    async def body(ctx):
        async with asyncio.timeout(7200), asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in (asyncio.sleep(3600, 2), ctx.step(lambda: 1 / (not broken)))]
        return [each.result() for each in tasks]

    run = job(body)
    assert (run.wait().status, broken.clear(), retry(run.id)) == ("failed", None, True)
    durable.advance("1h")
    assert run.wait().result == [2, 1]


@pytest.mark.parametrize("how", ["step fails", "time is up"])
def test_a_retry_starts_a_timeout_again(durable, how):
    broken = [True] * (how == "step fails")

    async def body(ctx):
        async with asyncio.timeout(60):
            await ctx.step(lambda: 1 / (not broken))
            return await ctx.wait_for_signal("t")

    run = job(body)
    durable.advance("1h")
    assert (run.wait().status, broken.clear(), retry(run.id)) == ("failed", None, True)
    durable.advance("59s")
    signal("t", "in time")
    assert run.wait().result == "in time"


def test_a_task_that_nothing_awaits_is_logged_at_once_and_a_generators_finally_runs(durable, caplog):
    async def body(ctx):
        async def numbers():
            try:
                yield 1
            finally:
                await ctx.step(mark, "one")
                await ctx.step(mark, "two")

        async def buggy():
            raise KeyError("typo")

        kept = [asyncio.create_task(buggy()), ctx.step(mark, "forgotten")]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 1)
        async for _ in numbers():
            break
        kept.clear()

    run = job(body)
    durable.advance("1s")
    assert (run.wait().status, marks(), caplog.text.count("raised KeyError('typo')")) == (
        "failed",
        ["one", "two"],
        1,
    )
    assert caplog.text.count("step(mark) and never awaited it") == 1


def test_compensation_and_continue_as_new(durable):
    async def body(ctx, rounds: int):
        ctx.compensate(mark, f"undo {rounds}")
        await asyncio.gather(ctx.sleep("1h"), ctx.step(abs, 1))
        ctx.continue_as_new(rounds + 1)

    run = job(body, 0)
    durable.advance("150m")
    cancel(run.id, compensate=True)
    assert (run.wait().status, marks()) == ("cancelled", ["undo 2"])


def test_a_step_has_its_tasks_context_and_a_workflow_can_be_awaited_in_another(durable):
    @workflow
    async def speak(ctx, language):
        with translation.override(language):
            return await ctx.step(translation.get_language)

    async def body(ctx):
        return await asyncio.gather(speak(ctx, "de"), speak(ctx, "fr"))

    assert job(body).wait().result == ["de", "fr"]


def test_changed_code_blocks_the_run_and_names_the_task(durable, redeploy):
    def define(token):
        async def body(ctx):
            await asyncio.gather(ctx.sleep("1h"), ctx.wait_for_signal(token))

        return workflow(name="job")(body)

    run = start(first := define("old"))
    durable.drain()
    redeploy(first), define("new")
    durable.advance("1h")
    assert 'in branch "task 2": it recorded signal "old"' in get_run(run.id).error


async def forgets(ctx):
    ctx.step(mark, "forgotten")
    await ctx.step(mark, "went on")


async def forgets_at_the_end(ctx):
    kept = ctx.sleep("1h")
    return bool(kept)


async def returns_a_call(ctx):
    return ctx.step(mark, "forgotten")


async def waits_for_ever(ctx):
    await asyncio.Event().wait()


async def spins(ctx):
    while True:
        await asyncio.sleep(0)


async def swallows(ctx):
    while True:
        with suppress(BaseException):
            await ctx.sleep("1h")


async def swallows_without_waiting(ctx):
    while True:
        with suppress(BaseException):
            ctx.patched("p")
            await ctx.sleep("1h")


async def queries(ctx):
    Mark.objects.count()


def awaits(make):
    async def body(ctx):
        await make(ctx)

    return body


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (forgets, "made the call step(mark) and never awaited it"),
        (forgets_at_the_end, "made the call sleep() and never awaited it"),
        (returns_a_call, "Write `return await ...`"),
        (waits_for_ever, "no durable call can bring about"),
        (swallows_without_waiting, "catches WorkflowSuspended in a loop"),
        (queries, "queries the database outside a step"),
        (spins, "spins without waiting"),
        (swallows, "catches WorkflowSuspended in a loop"),
        (awaits(lambda ctx: asyncio.open_connection("127.0.0.1", 1)), "call it with ctx.step()"),
        (awaits(lambda ctx: asyncio.to_thread(int)), "real I/O or a thread"),
        (awaits(lambda ctx: sync_to_async(int)()), "real I/O or a thread"),
        (awaits(lambda ctx: Mark.objects.acount()), "real I/O or a thread"),
        (awaits(lambda ctx: asyncio.create_subprocess_exec("true")), "real I/O or a thread"),
        (awaits(lambda ctx: asyncio.wrap_future(Future())), "a thread"),
        (awaits(lambda ctx: next(iter(asyncio.as_completed([ctx.sleep(1)])))), "Give it tasks"),
        (awaits(lambda ctx: asyncio.gather(*(ctx.sleep(1) for _ in range(1001)))), "at most 1,000 branches or tasks"),
        (awaits(lambda ctx: asyncio.gather(ctx.wait_for_signal("t"), ctx.wait_for_signal("t"))), "Two branches wait"),
        (awaits(lambda ctx: asyncio.sleep(1e18)), "over 100 years"),
    ],
)
def test_misuse_is_told_what_to_do(durable, body, words):
    run = job(body).wait()
    assert words in run.error
    assert (marks(), SignalWaiter.objects.count()) == ([], 0)
    assert run.status == "blocked" or run.error.startswith("ConfigError")


def test_a_call_that_a_cancel_kept_from_being_awaited_is_no_misuse(durable):
    async def body(ctx):
        turns = asyncio.Semaphore(1)

        async def limited(call):
            async with turns:
                await call

        with suppress(TimeoutError):
            async with asyncio.timeout(60):
                await asyncio.gather(*(limited(ctx.sleep("1h")) for _ in range(3)))

    run = job(body)
    durable.advance("1m")
    assert run.wait().status == "completed"


def test_async_steps_share_one_loop_and_keep_their_transaction(durable):
    loops = set()

    @step(atomic=True)
    async def write(fails):
        loops.add(asyncio.get_running_loop())
        await Mark.objects.acreate(key=str(fails))
        assert not fails

    run = job(
        lambda ctx: (
            ctx.parallel([partial(ctx.step, write, each) for each in (False, True)], return_exceptions=True) and 0
        )
    )
    assert (run.wait().status, marks(), len(loops)) == ("completed", ["False"], 1)


def test_an_async_step_is_freed_without_the_garbage_collector(request):
    async def work():
        return 1

    gc.disable()
    request.addfinalizer(gc.enable)
    freed = weakref.ref(work)
    assert step_loop.run(step_loop.Step("work", [], lambda: None, nullcontext), work) == 1
    del work
    # The loop's thread may still be leaving the step.
    eventually(lambda: freed() is None, patience=5)
