import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from django.conf import settings

from chaos import ledger, sabotage
from chaos.plans import MAP_WIDTH
from chaos.project.models import Effect
from django_durable import Context, SignalTimeoutError, current_step, step, workflow

sabotage.apply()


def _note(what: str, call: int | str, **facts: str) -> None:
    """`call` tells a run's calls apart without the engine's help: a step's number, or the nonce that is undone."""
    info = current_step()
    ledger.note(settings.FOLDER, what, run=info.run_id, call=call, key=info.idempotency_key, **facts)


def plain(call: int | str, pause: float = 0) -> str:
    """Each execution has a nonce of its own, so the checker can tell which one was recorded."""
    nonce = secrets.token_hex(8)
    _note("step", call, nonce=nonce)
    time.sleep(pause)
    return nonce


@step(retries=1, backoff="20ms", retry_on=(ConnectionError,))
def flaky(call: int) -> str:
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


@workflow
def leaf(ctx: Context, value: int) -> int:
    ctx.step(atomic, 0)
    return 2 * value


@workflow(cron="* * * * * *")
def every_second(ctx: Context, occurrence: str) -> str:
    ctx.step(atomic, 0)
    return occurrence


@workflow
def planned(ctx: Context, plan: dict[str, Any]) -> list[Any]:
    calls = count()
    outputs = [_perform(ctx, calls, kind, milliseconds) for kind, milliseconds in plan["operations"]]
    if plan["fails"]:
        raise ValueError("as planned")
    return outputs


def _perform(ctx: Context, calls: Iterator[int], kind: str, milliseconds: int) -> Any:
    match kind:
        case "step":
            return ctx.step(plain, next(calls), milliseconds / 4000)
        case "flaky":
            return ctx.step(flaky, next(calls))
        case "atomic":
            ctx.compensate(undo, nonce := ctx.step(atomic, next(calls)))
            return nonce
        case "sleep":
            return ctx.sleep(milliseconds)
        case "wait" | "bounded":
            try:
                return ctx.wait_for_signal(ctx.run_id, timeout=f"{milliseconds}ms" if kind == "bounded" else None)
            except SignalTimeoutError:
                return None
        case "approval":
            return int(ctx.request_approval("Go?").wait().comment)
        case "webhook":
            return ctx.webhook().wait()
        case "child":
            return ctx.start_child(leaf, milliseconds).wait()
        case _:
            return ctx.map(leaf, range(milliseconds, milliseconds + MAP_WIDTH), concurrency=2)
