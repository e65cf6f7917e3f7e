"""Workflows whose own code never returns."""

import threading
from functools import partial
from types import SimpleNamespace

from django_durable import workflow
from tests.app.flows.worker import mark, pass_gate

hidden = SimpleNamespace(event=threading.Event())
never = threading.Event()


@workflow
def stuck_in_a_loop(ctx):
    ctx.step(abs, 1)
    while True:  # loops here
        pass  # loops here


@workflow
def stuck_unforeseen(ctx):
    hidden.event.wait()  # waits here


@workflow
def stuck_in_own_thread(ctx):
    never.wait()  # waits here


@workflow
async def stuck_in_a_task(ctx):
    await ctx.step(abs, 1)
    hidden.event.wait()  # waits here


def gate_then_mark(path, key):
    pass_gate(path)
    mark(key)


@workflow
def bystander(ctx, path: str, branches: int):
    work = partial(ctx.step, gate_then_mark, path, "once")
    return len(ctx.parallel([work] * branches)) if branches else work() or 0
