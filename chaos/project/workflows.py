import secrets
import time
from typing import Any

from django.conf import settings

from chaos import ledger, sabotage
from chaos.plans import MAP_WIDTH
from chaos.project.models import Effect
from django_durable import Context, SignalTimeoutError, current_step, step, workflow

sabotage.apply()


def plain(pause: float = 0) -> str:
    """Each execution has a nonce of its own, so the checker can tell which one was recorded."""
    nonce = secrets.token_hex(8)
    ledger.note(settings.FOLDER, "step", nonce=nonce, key=current_step().idempotency_key, run=current_step().run_id)
    time.sleep(pause)
    return nonce


@step(retries=1, backoff="20ms", retry_on=(ConnectionError,))
def flaky() -> str:
    if current_step().attempt == 1:
        raise ConnectionError
    return plain()


@step(atomic=True)
def atomic() -> str:
    return Effect.objects.create(run=current_step().run_id, nonce=plain()).nonce


@step(atomic=True)
def undo(nonce: str) -> list[str]:
    return [atomic(), nonce]


@workflow
def leaf(ctx: Context, value: int) -> int:
    ctx.step(atomic)
    return 2 * value


@workflow(cron="* * * * * *")
def every_second(ctx: Context, occurrence: str) -> str:
    ctx.step(atomic)
    return occurrence


@workflow
def planned(ctx: Context, plan: dict[str, Any]) -> list[Any]:
    outputs = [_perform(ctx, kind, milliseconds) for kind, milliseconds in plan["operations"]]
    if plan["fails"]:
        raise ValueError("as planned")
    return outputs


def _perform(ctx: Context, kind: str, milliseconds: int) -> Any:
    match kind:
        case "step":
            return ctx.step(plain, milliseconds / 4000)
        case "flaky":
            return ctx.step(flaky)
        case "atomic":
            ctx.compensate(undo, nonce := ctx.step(atomic))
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
