"""The step bodies. Every system runs these same functions."""

import asyncio

from benchmarks.probe import Kind, mark

SLEEP_SECONDS = 2
PAUSE_SECONDS = 0.05
SLOW_STEP_SECONDS = 0.2
# A signal whose payload is at least this ends a `listen` run.
LAST = 1_000_000
SIGNALS_PER_GENERATION = 100


def advance(value: int) -> int:
    mark(Kind.STEP, value)
    return value + 1


def receive(payload: int) -> int:
    mark(Kind.RECEIVED, payload)
    return payload


def wake(key: int) -> int:
    mark(Kind.AWAKE, key)
    return key


async def await_provider(value: int) -> int:
    mark(Kind.STEP, value)
    await asyncio.sleep(SLOW_STEP_SECONDS)
    mark(Kind.AWAKE, value)
    return value + 1
