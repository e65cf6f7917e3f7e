"""Generated programs of nested branches, of both kinds, that crash at every write."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress

import pytest
from django.core.management import call_command
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from django_durable import SignalTimeoutError, StepError, current_step, get_run, signal, start, step, workflow
from django_durable.definition import registry
from django_durable.engine.journal import Journal
from django_durable.features.monitoring import code_check
from django_durable.models import BufferedSignal, Checkpoint, Run, SignalWaiter
from django_durable.runs import claims

LEAVES = ["step", "step", "atomic", "fail", "flaky", "sleep", "wait", "bounded", "uuid", "child", "map"]
GROUPS = ["parallel", "narrow", "collect", "race", "race", "in turn", "finally", "catch"]
ASYNC_GROUPS = ["gather", "task group", "first", "timeout"]
FAILURES = (StepError, SignalTimeoutError, TimeoutError, ExceptionGroup)


def programs(groups):
    leaves = st.tuples(st.sampled_from(LEAVES), st.integers(1, 5))
    nested = st.recursive(
        leaves, lambda inner: st.tuples(st.sampled_from(groups), st.lists(inner, min_size=2, max_size=3)), max_leaves=8
    )
    return st.tuples(st.sampled_from(groups), st.lists(nested, min_size=2, max_size=3))


def tokens_of(node, at="r"):
    kind, inner = node
    if kind in ("wait", "bounded"):
        yield at
    for index, each in enumerate(inner if isinstance(inner, list) else ()):
        yield from tokens_of(each, f"{at}{index}")


class Crash(BaseException):
    pass


class World:
    """One run of a program: what each pass saw, and what the steps did."""

    def __init__(self, program, is_async, seed, jitter=0):
        self.program, self.draw, self.jitter = program, random.Random(seed), jitter
        self.passes, self.executions, self.sent, self.reruns = [], [], [], []
        BufferedSignal.objects.all().delete(), Run.objects.all().delete()
        registry.workflows.pop(("generated", 1), None)
        world = self

        def plain(ctx):
            world.passes.append(seen := [])
            with suppress(*FAILURES):
                world.run(ctx, program, "r", seen)
            return seen

        async def awaiting(ctx):
            world.passes.append(seen := [])
            with suppress(*FAILURES):
                await world.arun(ctx, program, "r", seen)
            # Tasks that are left go on after this, so the list is copied.
            return list(seen)

        self.run_id = start(workflow(name="generated")(awaiting if is_async else plain)).id

    def work(self, kind, at):
        if Checkpoint.objects.filter(run=self.run_id, name=at, status__in=["completed", "failed"]).exists():
            self.reruns.append(at)
        time.sleep(self.draw.random() * self.jitter)
        self.executions.append((at, current_step().idempotency_key))
        if kind == "fail" or (kind == "flaky" and current_step().attempt == 1):
            raise ValueError(at)
        return self.draw.random()

    def call(self, ctx, kind, size, at):
        span = f"{size * 10}ms"
        match kind:
            case "sleep":
                return ctx.sleep(span)
            case "wait" | "bounded":
                return ctx.wait_for_signal(at, timeout=span if kind == "bounded" else None)
            case "uuid":
                return ctx.uuid()
            case "map":
                return ctx.map("quick", ["a", "b"], concurrency=1)
        options = step(name=at, atomic=kind == "atomic", retries=int(kind == "flaky"), backoff=span)
        return ctx.step(options(self.work), kind, at)

    def run(self, ctx, node, at, seen):
        kind, inner = node
        if kind in LEAVES:
            value = ctx.start_child("quick").wait() if kind == "child" else self.call(ctx, kind, inner, at)
            seen.append([at, str(value)])
            return
        parts = [lambda i=i, each=each: self.run(ctx, each, f"{at}{i}", seen) for i, each in enumerate(inner)]
        if kind == "in turn":
            [each() for each in parts]
        elif kind == "finally":
            try:
                [each() for each in parts[1:]]
            finally:
                parts[0]()
        elif kind == "catch":
            with suppress(*FAILURES):
                ctx.parallel(parts)
        else:
            seen.append([at, str(self.group(ctx, kind, parts))[:30]])

    def group(self, ctx, kind, parts):
        if kind == "race":
            return ctx.race({f"k.{index}": each for index, each in enumerate(parts)})
        return ctx.parallel(parts, concurrency=2 if kind == "narrow" else None, return_exceptions=kind == "collect")

    async def arun(self, ctx, node, at, seen):
        kind, inner = node
        if kind in LEAVES:
            call = (await ctx.start_child("quick")).wait() if kind == "child" else self.call(ctx, kind, inner, at)
            seen.append([at, str(await call), asyncio.get_running_loop().time()])
            return
        parts = [lambda i=i, each=each: self.arun(ctx, each, f"{at}{i}", seen) for i, each in enumerate(inner)]
        if kind == "in turn":
            [await each() for each in parts]
        elif kind == "finally":
            try:
                [await each() for each in parts[1:]]
            finally:
                await parts[0]()
        elif kind == "catch":
            with suppress(*FAILURES):
                await ctx.parallel(parts)
        elif kind == "gather":
            await asyncio.gather(*(each() for each in parts))
        elif kind == "task group":
            async with asyncio.TaskGroup() as group:
                [group.create_task(each()) for each in parts]
        elif kind == "first":
            tasks = [asyncio.create_task(each()) for each in parts]
            # An error that nothing asks for would fail the run.
            [each.add_done_callback(lambda task: task.cancelled() or task.exception()) for each in tasks]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            [each.cancel() for each in pending]
            # asyncio.wait() also returns when the end of the pass has unwound a task. That is no outcome to note.
            [each.result() for each in done if each.cancelled() or not isinstance(each.exception(), Exception)]
            seen.append([at, str([tasks.index(each) for each in (*done, *pending)])])
        elif kind == "timeout":
            async with asyncio.timeout(0.025):
                await asyncio.gather(*(each() for each in parts))
        else:
            seen.append([at, str(await self.group(ctx, kind, parts))[:30]])

    def play(self, go_on):
        """Send every token two signals, in a random order, and let the run go on between some of them."""
        tokens = list(tokens_of(self.program)) * 2
        self.draw.shuffle(tokens)
        for token in tokens:
            if self.draw.random() < 0.5:
                go_on(self.draw.randint(0, 20))
            self.sent.append(f"{token} {len(self.sent)}")
            signal(token, self.sent[-1])
        for _ in range(200):
            if get_run(self.run_id).has_ended:
                break
            go_on(50)

    def check(self):
        run = get_run(self.run_id)
        assert run.status == "completed", run.error
        # A pass that was cut short saw a beginning of the same, and so does one more replay of the whole.
        (cold,) = [each for each in self._unended() if each.run_id == run.id]
        assert code_check._problem(cold) is None
        last = self.passes[-1]
        assert last[: len(run.result)] == run.result
        assert all(each == last[: len(each)] for each in self.passes)
        assert self.reruns == []
        assert len(set(self.executions)) == len(dict(self.executions)) == len({key for _, key in self.executions})
        taken = run.checkpoints.filter(kind="signal", status="completed").values_list("result", flat=True)
        left = BufferedSignal.objects.filter(run=None).values_list("payload", flat=True)
        assert Counter([*taken, *left]) == Counter(self.sent)
        assert not (run.checkpoints.open().exists() or SignalWaiter.objects.filter(run=run).exists())

    def _unended(self):
        Run.objects.filter(pk=self.run_id).update(status="pending", ended_at=None)
        return list(claims.unfinished())


@pytest.mark.parametrize("is_async", [False, True])
@settings(max_examples=40, phases=[Phase.generate])
@given(data=st.data(), seed=st.integers(0, 99), every=st.sampled_from([1, 1, 2, 3]))
def test_every_replay_sees_the_same_whichever_write_is_the_last(durable, monkeypatch, is_async, data, seed, every):
    world, write, writes = (
        World(data.draw(programs(GROUPS + ASYNC_GROUPS * is_async)), is_async, seed),
        Journal.record,
        [],
    )

    def crashing(journal, entries):
        """Each write is first lost in a crash, then made, and followed by one."""
        what = [(each.run_id, each.path or each.position, each.status) for each, _ in entries]
        if what not in writes and (writes.append(what) or len(writes) % every == 0):
            raise Crash
        write(journal, entries)
        if len(writes) % every == 0 and not journal.is_locked:
            raise Crash

    def go_on(milliseconds):
        while True:
            try:
                return durable.advance(f"{milliseconds}ms")
            except Crash:
                Run.objects.filter(status="running").update(crashes=0)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "record", crashing)
        world.play(go_on)
    world.check()


@pytest.mark.parametrize("is_async", [False, True])
@settings(max_examples=20, phases=[Phase.generate])
@given(data=st.data(), seed=st.integers(0, 99))
def test_so_it_does_in_a_worker_where_steps_end_in_any_order(transactional_db, is_async, data, seed):
    world = World(data.draw(programs(GROUPS + ASYNC_GROUPS * is_async)), is_async, seed, jitter=0.02)

    def go_on(milliseconds):
        call_command("durable_worker", "--once", verbosity=0)

    world.play(go_on)
    world.check()
