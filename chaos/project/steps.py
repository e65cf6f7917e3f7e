"""The steps, each of which notes its executions in the ledger."""

import asyncio
import secrets
import time
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.db import Error

from chaos import ledger
from chaos.project.models import Draft, Effect
from django_durable import current_step, step


def _note(what: str, call: int | str, **facts: Any) -> None:
    """`call` tells a run's calls apart without the engine's help: a number, a planned path or an undone nonce."""
    info = current_step()
    ledger.note(settings.FOLDER, what, run=info.run_id, call=call, key=info.idempotency_key, **facts)


def plain(call: int | str, pause: float = 0) -> str:
    """Each execution has a nonce of its own, so the checker can tell which one was recorded."""
    nonce = secrets.token_hex(8)
    _note("step", call, nonce=nonce)
    time.sleep(pause)
    return nonce


@step(name="plain")
def in_bytes(call: int, pause: Decimal) -> Any:
    """Its result is shown as text, and must reach every pass as bytes with no annotation's help."""
    return plain(call, float(pause)).encode()


@step(retries=1, backoff="20ms", retry_on=(ConnectionError,))
def flaky(call: int | str) -> str:
    if current_step().attempt == 1:
        _note("failure", call)
        raise ConnectionError
    return plain(call)


@step(atomic=True)
def atomic(call: int | str) -> str:
    return Effect.objects.create(run=current_step().run_id, nonce=plain(call)).nonce


@step(atomic=True)
def undo(nonce: str) -> list[str]:
    return [atomic(nonce), nonce]


async def awaited(call: str, pause: float) -> str:
    nonce = plain(call)
    await asyncio.sleep(pause)
    return nonce


@step(atomic=True)
async def write(call: str) -> str:
    """It has no undo step."""
    return (await Effect.objects.acreate(run=current_step().run_id, nonce=plain(call))).nonce


# These two are retried because a fault can break a query or outlast a timeout. The checker excuses no other retry.
@step(retries=10, backoff="20ms", retry_on=(Error,))
async def querying(call: str, pause: float) -> str:
    nonce = secrets.token_hex(8)
    _note("step", call, nonce=nonce, queries=True)
    await Draft.objects.acreate(nonce=nonce, begun_by=current_step().run_id)
    await asyncio.sleep(pause)
    await Draft.objects.filter(nonce=nonce).aupdate(finished_by=current_step().idempotency_key)
    return nonce


@step(timeout="30s", retries=10, backoff="20ms", retry_on=(Error, TimeoutError))
async def timed(call: str, pause: float) -> str:
    """About half of its calls query too. The timeout allows for their wait for the write lock on a busy SQLite."""
    body = querying if round(pause * 1000) % 2 else awaited
    return await body(call, pause)


@step(timeout="3s", retries=10, backoff="20ms", retry_on=(TimeoutError,))
async def overrunning(call: str, pause: float) -> str:
    """Only the timeout can end its first attempt. The timeout allows for a second attempt on a busy machine."""
    if current_step().attempt == 1:
        nonce = secrets.token_hex(8)
        _note("failure", call, nonce=nonce)
        try:
            await asyncio.sleep(3600)
        finally:
            _note("cancelled", call, nonce=nonce)
    return plain(call)
