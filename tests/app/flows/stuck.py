"""Workflows whose own code never returns."""

import os
import threading
from functools import partial

from django_durable import bounds, workflow
from tests.app.flows.worker import mark, pass_gate

# In a list, so that the worker cannot tell from a workflow's code that it uses an event.
hidden = [threading.Event()]
never = threading.Event()

if "TEST_STUCK_SECONDS" in os.environ:
    bounds.WORKFLOW_CODE_SECONDS = int(os.environ["TEST_STUCK_SECONDS"])


@workflow
def stuck_in_a_loop(ctx):
    ctx.step(abs, 1)
    while True:  # loops here
        pass  # loops here


@workflow
def stuck_unforeseen(ctx):
    hidden[0].wait()  # waits here


@workflow
def stuck_in_own_thread(ctx):
    never.wait()  # waits here


@workflow
async def stuck_in_a_task(ctx):
    await ctx.step(abs, 1)
    hidden[0].wait()  # waits here


def gate_then_mark(path, key):
    pass_gate(path)
    mark(key)


@workflow
def bystander(ctx, path: str, branches: int):
    work = partial(ctx.step, gate_then_mark, path, "once")
    return len(ctx.parallel([work] * branches)) if branches else work() or 0
