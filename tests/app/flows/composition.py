"""Workflows for the tests of composition and of django-q2."""

import os

from django_durable import current_step, step, workflow
from tests.app.flows.worker import mark, mark_once, pass_gate


@workflow
def undoes(ctx, gate: str):
    ctx.compensate(mark_once, "undone last")
    ctx.compensate(pass_gate, gate)
    ctx.compensate(mark_once, "undone first")
    raise ValueError("no seats")


@workflow
def books_at_gate(ctx, gate: str):
    ctx.step(pass_gate, gate)
    ctx.compensate(mark_once, "undone")
    ctx.step(mark_once, "went on")


@step(cluster="reports", retries=1, backoff="10ms", atomic=True)
def remote(gate, failures):
    if gate:
        pass_gate(gate)
    mark("remote")
    if current_step().attempt <= failures:
        raise ConnectionError("not yet")
    return {"pid": os.getpid(), "attempt": current_step().attempt, "run": current_step().run_id}


@workflow
def delegates(ctx, options: dict):
    return {**ctx.step(remote, options.get("gate"), options.get("failures", 0)), "then": ctx.step(os.getpid)}


@step(cluster="reports", timeout="300ms")
def remote_with_timeout(gate):
    pass_gate(gate)


@workflow
def delegates_briefly(ctx, gate: str):
    ctx.step(remote_with_timeout, gate)


@workflow(cron=os.environ.get("TEST_CRON"))
def scheduled(ctx, due: str):
    return due
