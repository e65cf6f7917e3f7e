"""Workflows for the tests of streams and live pages."""

from django_durable import current_step, step, workflow
from tests.app.flows.worker import pass_gate


@step(retries=1, backoff="1ms")
def narrate(gate):
    """It says a line before each of three gates. Its first attempt fails at the second."""
    for number, line in enumerate(["<img src=x onerror=alert(1)>one ", "two ", "three "], 1):
        current_step().emit(line)
        pass_gate(f"{gate}{number}")
        if number == 2 and current_step().attempt == 1:
            raise ValueError("lost the thread")
    current_step().emit({"not": "text"})
    current_step().emit("end")


@workflow
def awaits_turn(ctx, number: int):
    ctx.wait_for_signal(f"turn:{number}")


@workflow
def narrated(ctx, gate: str):
    ctx.step(narrate, gate)
    ctx.map(awaits_turn, [1, 2])


@step(cluster="reports")
def call_out(gate):
    current_step().emit("from afar")
    pass_gate(gate)


@workflow
def narrated_remotely(ctx, gate: str):
    ctx.parallel([lambda: ctx.step(call_out, gate), lambda: ctx.step(lambda: current_step().emit("from here"))])
