"""Absurd's workflows and its worker process: `python -m benchmarks.systems.absurd_worker URL SETTINGS`."""

import asyncio
import itertools
import json
import sys
import threading
from functools import partial
from typing import Any

from absurd_sdk import Absurd, AsyncAbsurd, AsyncTaskContext, TaskContext

from benchmarks.probe import Kind, mark
from benchmarks.steps import LAST, PAUSE_SECONDS, SLEEP_SECONDS, advance, await_provider, receive, wake


def three_steps(value: int, ctx: TaskContext) -> int:
    for _ in range(3):
        value = ctx.step("advance", partial(advance, value))
    return value


def listen(key: int, ctx: TaskContext) -> int:
    total = 0
    for index in itertools.count():
        payload = ctx.step("receive", partial(receive, ctx.await_event(f"{key}:{index}")))
        total += payload
        if payload >= LAST:
            break
    return total


def nap(key: int, ctx: TaskContext) -> int:
    mark(Kind.ASLEEP, key)
    ctx.sleep_for("nap", SLEEP_SECONDS)
    return ctx.step("wake", partial(wake, key))


def waits(key: int, ctx: TaskContext) -> int:
    value = ctx.step("advance", partial(advance, key))
    ctx.sleep_for("pause", PAUSE_SECONDS)
    return ctx.step("advance", partial(advance, value + ctx.await_event(f"{key}:0")))


async def awaits(value: int, ctx: AsyncTaskContext) -> int:
    return await ctx.step("await_provider", partial(await_provider, value))


def serve(url: str, options: dict[str, Any]) -> None:
    client = Absurd(url)
    for workflow in (three_steps, listen, nap, waits):
        client.register_task(workflow.__name__)(workflow)
    client.start_worker(**options)


async def serve_async(url: str, count: int, options: dict[str, Any]) -> None:
    # An async client finishes one whole batch before it claims the next, so several keep more steps in flight.
    clients = [AsyncAbsurd(url) for _ in range(count)]
    for client in clients:
        client.register_task(awaits.__name__)(awaits)
    await asyncio.gather(*(client.start_worker(**options) for client in clients))


def main(url: str, settings: dict[str, Any]) -> None:
    if "async_clients" in settings:
        count = settings.pop("async_clients")
        asyncio.run(serve_async(url, count, settings))
        return
    # A client's own threads share its one connection, so several clients outrun its `concurrency`.
    for _ in range(settings.pop("clients") - 1):
        threading.Thread(target=serve, args=(url, settings), daemon=True).start()
    serve(url, settings)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
