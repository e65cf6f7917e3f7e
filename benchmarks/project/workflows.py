"""This project's workflows: the five that every system has, then those of its own workloads."""

import math
import os
import time
from datetime import timedelta
from functools import partial

from benchmarks.probe import Kind, mark
from benchmarks.project import streaming as streaming
from benchmarks.project.models import Row
from benchmarks.steps import (
    LAST,
    PAUSE_SECONDS,
    SIGNALS_PER_GENERATION,
    SLEEP_SECONDS,
    SLOW_STEP_SECONDS,
    advance,
    await_provider,
    receive,
    wake,
)
from django_durable import AsyncContext, Context, Limit, step, workflow

if "BENCHMARK_ALWAYS_REPLAY" in os.environ:
    # This module is private. Importing it only here lets the other workloads run on commits that lack it.
    from django_durable.engine import pass_cache

    pass_cache.MIN_CHECKPOINTS = math.inf


def add_up_signals(ctx: Context, token_suffix: str = "") -> int:
    total = payload = 0
    while payload < LAST:
        payload = ctx.step(receive, ctx.wait_for_signal(f"listen:{ctx.run_id}{token_suffix}"))
        total += payload
    return total


@workflow
def three_steps(ctx: Context, value: int) -> int:
    for _ in range(3):
        value = ctx.step(advance, value)
    return value


@workflow
def listen(ctx: Context, key: int) -> int:
    return add_up_signals(ctx)


@workflow
def subscriber(ctx: Context, topic: str) -> int:
    return int(ctx.subscribe(topic).wait())


@workflow
def nap(ctx: Context, key: int) -> int:
    mark(Kind.ASLEEP, key)
    ctx.sleep(f"{SLEEP_SECONDS}s")
    return ctx.step(wake, key)


@workflow
def waits(ctx: Context, key: int) -> int:
    value = ctx.step(advance, key)
    ctx.sleep(timedelta(seconds=PAUSE_SECONDS))
    return ctx.step(advance, value + ctx.wait_for_signal(f"listen:{ctx.run_id}"))


@workflow
async def awaits(ctx: AsyncContext, value: int) -> int:
    return await ctx.step(await_provider, value)


@workflow
async def listen_async(ctx: AsyncContext, key: int) -> int:
    total = payload = 0
    while payload < LAST:
        payload = await ctx.step(receive, await ctx.wait_for_signal(f"listen:{ctx.run_id}"))
        total += payload
    return total


@workflow
def listen_in_branches(ctx: Context, count: int) -> list[int]:
    return ctx.parallel([partial(add_up_signals, ctx, f":{branch}") for branch in range(count)])


def write_message(number: int) -> dict[str, int | str]:
    """Return a result of about 1 KB."""
    return {"number": number, "text": f"{number:>10}" * 100}


@workflow
def listen_after_messages(ctx: Context, count: int) -> int:
    """Hold on to every step's result while waiting, as an agent holds its conversation."""
    messages = [ctx.step(write_message, number) for number in range(count)]
    return add_up_signals(ctx) + len(messages)


@workflow
def listen_after_steps(ctx: Context, steps: int) -> int:
    value = 0
    for _ in range(steps):
        value = ctx.step(advance, value)
    mark(Kind.REPLAYED, steps)
    return value + add_up_signals(ctx)


@workflow
def listen_afresh(ctx: Context, total: int) -> int:
    for _ in range(SIGNALS_PER_GENERATION):
        payload = ctx.step(receive, ctx.wait_for_signal(f"listen:{ctx.run_id}"))
        total += payload
        if payload >= LAST:
            return total
    return ctx.continue_as_new(total)


@workflow
def alarm(ctx: Context, epoch_milliseconds: int) -> int:
    ctx.sleep_until(epoch_milliseconds)
    return ctx.step(wake, 0)


@workflow
def one_step(ctx: Context, value: int) -> int:
    return ctx.step(advance, value)


@workflow
def fan_out(ctx: Context, count: int) -> list[int]:
    return ctx.map(one_step, list(range(count)))


def look_up(value: int) -> int:
    Row.objects.get(pk=1)
    return advance(value)


@workflow
def three_queries(ctx: Context, value: int) -> int:
    for _ in range(3):
        value = ctx.step(look_up, value)
    return value


def insert(value: int) -> int:
    Row.objects.create(value=value)
    return advance(value)


@step(timeout="30s")
def timed_insert(value: int) -> int:
    return insert(value)


@step(atomic=True)
def atomic_insert(value: int) -> int:
    return insert(value)


@workflow
def three_inserts(ctx: Context, value: int) -> int:
    for _ in range(3):
        value = ctx.step(insert, value)
    return value


@workflow
def three_timed_inserts(ctx: Context, value: int) -> int:
    for _ in range(3):
        value = ctx.step(timed_insert, value)
    return value


@workflow
def three_atomic_inserts(ctx: Context, value: int) -> int:
    for _ in range(3):
        value = ctx.step(atomic_insert, value)
    return value


@workflow
def steps_in_a_row(ctx: Context, count: int) -> list[int]:
    return [ctx.step(advance, value) for value in range(count)]


@workflow
def steps_in_branches(ctx: Context, count: int) -> list[int]:
    return ctx.parallel([partial(ctx.step, advance, value) for value in range(count)])


def advance_slowly(value: int) -> int:
    result = advance(value)
    time.sleep(SLOW_STEP_SECONDS)
    return result


@workflow
def slow_steps_in_branches(ctx: Context, count: int) -> list[int]:
    return ctx.parallel([partial(ctx.step, advance_slowly, value) for value in range(count)])


@workflow
async def three_awaited_steps(ctx: AsyncContext, value: int) -> int:
    for _ in range(3):
        value = await ctx.step(advance, value)
    return value


@workflow
def sleeping_branches(ctx: Context, count: int) -> None:
    ctx.parallel([partial(ctx.sleep, "1 day")] * count)


@workflow(limit=Limit("listeners", concurrency=1))
def listen_in_turn(ctx: Context, key: int) -> int:
    return add_up_signals(ctx)


@workflow(limit=Limit("runs", concurrency=1, key=lambda value: value % 1000))
def three_in_turn(ctx: Context, value: int) -> int:
    return three_steps(ctx, value)


@step(limit=Limit("steps", concurrency=1, key=lambda value, key: key))
def limited_advance(value: int, key: int) -> int:
    return advance(value)


@workflow
def three_limited_steps(ctx: Context, value: int) -> int:
    key = value % 1000
    for _ in range(3):
        value = ctx.step(limited_advance, value, key)
    return value


@step(limit=Limit("daily", rate="100000/day"))
def daily_advance(value: int) -> int:
    return advance(value)


@workflow
def three_daily_steps(ctx: Context, value: int) -> int:
    for _ in range(3):
        value = ctx.step(daily_advance, value)
    return value


def call_provider() -> int:
    time.sleep(0.05)
    return advance(0)


@workflow(limit=Limit("tenants", concurrency=4, key=lambda tenant: tenant))
def for_tenant(ctx: Context, tenant: int) -> int:
    """Tenant 0 is the large one."""
    return ctx.step(receive, tenant) if tenant else ctx.step(call_provider)
