"""Workflows for the tests of branches in real workers."""

import asyncio
import os
import time
from functools import partial
from pathlib import Path

from django_durable import current_step, step, workflow
from tests.app.flows.composition import remote
from tests.app.flows.worker import mark, mark_at_gate, mark_once, pass_gate


@workflow
def abreast(ctx, given: dict):
    fn = {"plain": pass_gate, "atomic": mark_at_gate, "timed": step(timeout="40s")(pass_gate)}[given["kind"]]
    return ctx.parallel([partial(ctx.step, fn, given["gate"])] * given["count"])


@workflow
async def abreast_async(ctx, given: dict):
    return await asyncio.gather(*(ctx.step(pass_gate, given["gate"]) for _ in range(given["count"])))


@workflow
def beside_a_step(ctx, gate: str):
    def nap():
        ctx.sleep("300ms")
        ctx.step(mark, "timer")

    ctx.parallel([partial(ctx.step, pass_gate, gate), nap, lambda: ctx.step(mark, ctx.wait_for_signal("t"))])


@workflow
def books_in_a_race(ctx, gate: str):
    def book():
        try:
            ctx.step(pass_gate, gate)
            ctx.compensate(mark_once, "undone")
        finally:
            ctx.step(mark, "unlocked")
        ctx.step(mark, "went on")

    ctx.race({"book": book, "stop": partial(ctx.wait_for_signal, "stop")})
    raise ValueError("stopped")


@step(cancellable=True)
async def listens(gate):
    Path(f"{gate}.arrivals").write_text(str(os.getpid()))
    try:
        await asyncio.sleep(1e6)
    finally:
        Path(gate).touch()


@step(cancellable=True)
def polls(gate):
    Path(f"{gate}.arrivals").write_text(str(os.getpid()))
    while not current_step().cancelled:
        time.sleep(0.01)
    Path(gate).touch()
    raise InterruptedError


@workflow
def cancellable(ctx, given: dict):
    ctx.compensate(mark_once, "undone")
    work = partial(ctx.step, globals()[given["step"]], given["gate"])
    return ctx.race({"work": work, "stop": partial(ctx.wait_for_signal, "stop")})[0] if given["races"] else work()


_connection = []


async def ask_over_a_kept_connection():
    async def echo(reader, writer):
        while line := await reader.readline():
            writer.write(line)

    if not _connection:
        server = await asyncio.start_server(echo, "127.0.0.1", 0)
        _connection.extend([*await asyncio.open_connection(*server.sockets[0].getsockname()), server])
    _connection[1].write(b"hello\n")
    return (await _connection[0].readline()).decode()


@workflow
def keeps_alive(ctx):
    return ctx.step(ask_over_a_kept_connection)


@workflow
def blocks_the_loop(ctx, gate: str):
    async def careless():
        pass_gate(gate)

    ctx.step(careless)


@workflow
def delegates_abreast(ctx):
    def delegate(failures):
        return {**ctx.step(remote, None, failures), "is new": ctx.patched(f"after {failures}")}

    return ctx.parallel([partial(delegate, 0), partial(delegate, 1), partial(ctx.step, os.getpid)])


@workflow
def many_short_steps(ctx):
    ctx.parallel([partial(ctx.step, time.sleep, 0.1)] * 900)
