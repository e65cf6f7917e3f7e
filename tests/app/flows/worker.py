"""Workflows for the tests of the worker."""

import os
import signal
import time
from pathlib import Path

from django.db import connection, transaction

from django_durable import StepError, current_step, step, workflow
from tests.app.models import Mark


def mark(key):
    Mark.objects.create(key=key)


mark_once = step(atomic=True, name="mark_once")(mark)


def pass_gate(gate):
    """Note the arrival in a file, then stay until the test opens the gate."""
    with Path(f"{gate}.arrivals").open("a") as arrivals:
        arrivals.write(f"{os.getpid()}\n")
    while not any(Path(name).exists() for name in (gate, f"{gate}.{os.getpid()}")):
        time.sleep(0.01)
    return os.getpid()


@step(atomic=True)
def mark_at_gate(gate):
    mark(f"atomic by {os.getpid()}")
    return pass_gate(gate)


@workflow
def quick(ctx, key: str = "quick"):
    ctx.step(mark_once, key)
    return key


@workflow(queue="heavy")
def heavy(ctx):
    return "lifted"


@workflow
def gated(ctx, gate: str):
    ctx.step(mark, "before")
    pid = ctx.step(pass_gate, gate)
    ctx.step(mark, "after")
    return pid


@workflow
def gated_atomic(ctx, gate: str):
    return ctx.step(mark_at_gate, gate)


@workflow
def gated_between_steps(ctx, gate: str):
    ctx.step(mark, "before")
    pass_gate(gate)
    ctx.step(mark, "after")


@workflow
def gated_then_queries(ctx, gate: str):
    def query():
        mark("connected")
        pass_gate(gate)
        mark("queried")
        return current_step().attempt

    return ctx.step(query)


@workflow
def awaits(ctx, token: str):
    return ctx.wait_for_signal(token)


@workflow
def awaits_either(ctx, token: str):
    """A wait on two tokens takes a transaction of its own, on PostgreSQL too."""
    return ctx.wait_for_any({"this": token, "other": f"not {token}"})[1]


@workflow
def collects(ctx, token: str):
    return list(iter(lambda: ctx.wait_for_signal(token), "stop"))


@workflow
def naps(ctx, duration: str):
    ctx.sleep(duration)
    return ctx.step(time.clock_gettime, time.CLOCK_MONOTONIC)


@workflow
def wakes_often(ctx, times: int):
    for _ in range(times):
        ctx.sleep("2ms")


@workflow
def poison(ctx, gate: str):
    def kill_the_worker():
        time.sleep(0.15)
        if not Path(gate).exists():
            os.kill(os.getpid(), signal.SIGKILL)

    ctx.step(kill_the_worker)


@workflow
def slow(ctx):
    ctx.step(time.sleep, 0.3)


@workflow
def wrecks_its_connection(ctx):
    def fail_a_transaction():
        with connection.cursor() as cursor:
            cursor.execute("BEGIN")
            try:
                cursor.execute("SELECT * FROM nothing_like_it")
            except Exception:
                return "swallowed"

    def leave_atomic_open():
        transaction.atomic().__enter__()

    errors = []
    for each in fail_a_transaction, leave_atomic_open:
        try:
            ctx.step(each)
        except StepError as error:
            errors.append("left a transaction open" in str(error))
    ctx.step(mark, "afterwards")
    return errors


@workflow
def raises_base_exception(ctx):
    def leave():
        raise KeyboardInterrupt

    ctx.step(leave)


@workflow
def fails_at_first(ctx):
    def flaky():
        if Mark.objects.get_or_create(key="tried")[1]:
            raise ConnectionError("the first try")

    ctx.step(flaky)


@workflow
def swallows(ctx):
    while True:
        try:
            return ctx.sleep("1h")
        except:  # noqa: E722
            pass
