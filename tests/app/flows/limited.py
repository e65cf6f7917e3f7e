"""Workflows for the tests of limits under real workers."""

import time

from django_durable import Limit, step, workflow
from tests.app.flows.worker import mark, pass_gate

one_at_a_time = Limit("one at a time", concurrency=1, key=lambda gate: "all")
in_turn = Limit("in turn", concurrency=1)
few = Limit("few", concurrency=3, key=lambda key, number: key)


@workflow
def step_behind_limit(ctx, gate: str):
    return ctx.step(step(limit=one_at_a_time)(pass_gate), gate)


@workflow(limit=in_turn)
def run_behind_limit(ctx, gate: str):
    return ctx.step(pass_gate, gate)


@step(limit=few)
def logged(key, number):
    mark(f"+ {key}")
    time.sleep(0.01)
    mark(f"- {key}")
    return number


@workflow
def many_behind_limit(ctx, key: str):
    first = ctx.step(logged, key, 1)
    return first + sum(ctx.parallel([lambda n=n: ctx.step(logged, key, n) for n in range(5)]))
