"""Workflows for tests/project/test_upgrade.py. The released code runs them too, so they may use only what it has."""

from django_durable import current_step, workflow
from tests.app.flows.worker import mark, mark_once, pass_gate

# A worker on this queue leaves the stored runs as they are.
QUEUE = "upgraded"


def key():
    return current_step().idempotency_key


@workflow(queue=QUEUE)
def echoes(ctx):
    ctx.step(mark_once, ctx.run_id)
    ctx.sleep("1ms")
    return [ctx.wait_for_signal(ctx.run_id), ctx.step(key)]


@workflow(queue=QUEUE)
def charges_at_gate(ctx, gate: str):
    def charge():
        mark(f"charge {key()}")
        return pass_gate(gate)

    return ctx.step(charge)


@workflow(queue=QUEUE)
def starts_afresh(ctx, earlier_key: str | None):
    if earlier_key is None:
        ctx.wait_for_signal(ctx.run_id)
        ctx.continue_as_new(ctx.step(key))
    return [earlier_key, ctx.step(key)]
