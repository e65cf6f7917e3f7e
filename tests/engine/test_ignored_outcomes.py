"""A refusal, a patch, a cleanup or a task's error is never passed over in silence."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from inspect import iscoroutinefunction

import pytest
from django.core.exceptions import ValidationError
from django.core.management import call_command

from django_durable import StepError, decide, get_run, signal, start, tick, update, workflow
from django_durable.engine.journal import Journal
from django_durable.models import Approval, Checkpoint, Run
from tests.app.flows.worker import mark
from tests.helpers.processes import eventually
from tests.helpers.shorthand import job, marks


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("format", [2, 3])
def test_a_decision_is_true_only_if_it_approves(durable, admin_user, approved, format):
    def body(ctx):
        decision = ctx.request_approval("Pay?").wait()
        ctx.sleep("1s")
        return [bool(decision), *map(bool, decision.votes)]

    run = job(body)
    Run.objects.update(format=format)
    durable.drain()
    assert bool(decide(Approval.objects.get().pk, admin_user, approved=approved)) is approved
    durable.advance("1s")
    assert run.wait().result == [approved, approved]


def test_an_update_is_true_only_if_it_is_accepted(durable):
    listens = workflow(name="job")(lambda ctx: ctx.on_update("size"))

    @listens.validator("size")
    def check(run, payload):
        if payload < 0:
            raise ValidationError("Too small.")

    run = start(listens)
    assert (bool(update(run.id, "size", -1)), bool(update(run.id, "size", 1))) == (False, True)


class Crash(BaseException):
    pass


def patches_in_branches(ctx):
    def branch(name):
        ctx.step(mark, name)
        return ctx.patched(name)

    return ctx.parallel([partial(branch, "one"), partial(branch, "two"), lambda: ctx.sleep("1s") or True])


async def patches_async(ctx):
    await ctx.step(mark, "one")
    first = ctx.patched("one")
    await asyncio.gather(ctx.step(mark, "two"), ctx.sleep("1s"))
    return [first, ctx.patched("two"), True]


@pytest.mark.parametrize("body", [patches_in_branches, patches_async])
def test_a_new_run_takes_the_new_path_whichever_commit_a_crash_follows(durable, monkeypatch, body):
    record = Journal.record

    def crashing(self, writes):
        record(self, writes)
        raise Crash

    run = job(body)
    monkeypatch.setattr(Journal, "record", crashing)
    while not get_run(run.id).has_ended:
        with suppress(Crash):
            durable.advance("1s")
    assert get_run(run.id).result == [True, True, True]


def test_a_branch_that_had_ended_before_the_patch_keeps_the_old_path(durable, redeploy):
    def body(patches, ctx):
        return ctx.parallel([lambda: [ctx.step(int), patches and ctx.patched("new")], partial(ctx.sleep, "1h")])[0]

    run = start(old := workflow(name="job")(partial(body, False)))
    durable.drain()
    redeploy(old)
    workflow(name="job")(partial(body, True))
    durable.advance("1h")
    assert run.wait().result == [0, False]


def until_the_race_is_won(fails=False):
    eventually(Checkpoint.objects.filter(name="win", status="completed").exists)
    if fails:
        raise ConnectionError


def win():
    eventually(lambda: "began" in marks())


def slow(fails=False):
    mark("began")
    until_the_race_is_won(fails)


def release(*args):
    mark("released")


class Held:
    def __init__(self, ctx):
        self.ctx = ctx

    def __enter__(self):
        pass

    def __exit__(self, *error):
        self.ctx.step(release, self.ctx.uuid())


@contextmanager
def held(ctx):
    yield
    ctx.step(release)


def with_the_time(ctx):
    try:
        ctx.step(slow)
    finally:
        ctx.step(release, ctx.now())


def with_a_class(ctx):
    with Held(ctx):
        ctx.step(slow)


def with_a_generator(ctx):
    with held(ctx):
        ctx.step(slow)


def with_a_sleep_and_branches(ctx):
    try:
        ctx.step(slow)
    finally:
        ctx.sleep("1ms")
        ctx.parallel([partial(ctx.step, release)])


def after_an_endless_loop(ctx):
    try:
        while True:
            ctx.step(slow, fails=True)
    finally:
        ctx.step(release, ctx.now())


async def awaiting_in_finally(ctx):
    try:
        pass
    finally:
        await ctx.step(slow)
        await ctx.step(release, await ctx.now())


async def awaiting_in_an_exit(ctx):
    @asynccontextmanager
    async def holding():
        yield
        await ctx.step(slow)
        await ctx.step(release)

    async with holding():
        pass


LOSERS = [with_the_time, with_a_class, with_a_generator, with_a_sleep_and_branches, after_an_endless_loop]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("loser", [*LOSERS, awaiting_in_finally, awaiting_in_an_exit])
def test_a_races_loser_finishes_its_cleanup_and_nothing_more(loser):
    def plain(ctx):
        return ctx.race({"won": partial(ctx.step, win), "lost": lambda: [loser(ctx), ctx.step(mark, "went on")]})[0]

    async def awaiting(ctx):
        async def lose():
            await loser(ctx)
            await ctx.step(mark, "went on")

        return (await ctx.race({"won": partial(ctx.step, win), "lost": lose}))[0]

    run = job(plain if loser in LOSERS else awaiting)
    eventually(lambda: call_command("durable_worker", "--once", verbosity=0) or get_run(run.id).has_ended)
    assert (get_run(run.id).result, marks()) == ("won", ["began", "released"])


async def in_a_task_group(ctx):
    async with asyncio.TaskGroup() as group:
        group.create_task(ctx.wait_for_signal("never"))


async def in_a_stacked_task_group(ctx):
    async with AsyncExitStack() as stack:
        group = await stack.enter_async_context(asyncio.TaskGroup())
        group.create_task(ctx.wait_for_signal("never"))


async def in_an_async_entry(ctx):
    async with asyncio.Semaphore(0):
        pass


def in_an_entry(ctx):
    @contextmanager
    def waiting():
        yield ctx.wait_for_signal("never")

    with waiting():
        return 1


def in_a_try(ctx):
    try:
        ctx.wait_for_signal("never")
    except ValueError:
        pass
    finally:
        ctx.step(int)


@pytest.mark.parametrize("loser", [in_a_task_group, in_a_stacked_task_group, in_an_async_entry, in_an_entry, in_a_try])
def test_a_loser_that_waits_outside_its_cleanup_is_cancelled(durable, loser):
    def race(ctx):
        return ctx.race({"loser": partial(loser, ctx), "timeout": partial(ctx.sleep, "1h")})

    async def awaiting(ctx):
        return await race(ctx)

    run = job(awaiting if iscoroutinefunction(loser) else race)
    durable.advance("1h")
    assert run.wait().result == ["timeout", None]


def fail():
    raise ConnectionError("The mail server is down.")


async def forgets_a_task(ctx):
    asyncio.create_task(ctx.step(fail))  # noqa: RUF006
    await ctx.sleep("1s")


async def forgets_it_and_continues(ctx):
    await forgets_a_task(ctx)
    ctx.continue_as_new()


async def forgets_a_gather(ctx):
    asyncio.gather(ctx.step(fail), ctx.step(int))
    await ctx.sleep("1s")


@pytest.mark.parametrize("body", [forgets_a_task, forgets_it_and_continues, forgets_a_gather])
def test_an_error_that_nothing_awaits_fails_the_run(durable, body):
    run = job(body)
    durable.advance("1s")
    assert run.wait().status == "failed" and "The mail server is down." in run.error


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(("cancels", "status"), [(False, "failed"), (True, "completed")])
def test_so_does_a_step_that_fails_after_the_return_unless_its_task_was_cancelled(cancels, status):
    async def body(ctx):
        task = asyncio.create_task(ctx.step(slow, fails=True))
        await ctx.step(win)
        if cancels:
            task.cancel()

    run = job(body)
    call_command("durable_worker", "--once", verbosity=0)
    assert get_run(run.id).status == status


def test_an_error_that_is_awaited_later_is_the_workflows_to_handle(db):
    async def body(ctx):
        task = asyncio.create_task(ctx.step(fail))
        await ctx.wait_for_signal("later")
        with suppress(StepError):
            await task

    run = job(body)
    tick()
    signal("later")
    tick()
    assert get_run(run.id).status == "completed"
