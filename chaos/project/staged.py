"""The workflows of the scenes and of the schedules, and the provider's endpoint."""

import time
from datetime import datetime
from typing import Any

from django.conf import settings
from django.http import HttpRequest

from chaos import ledger, plans
from chaos.project.models import Action, Receipt
from chaos.scenes import Plan
from django_durable import (
    Context,
    current_step,
    signal,
    step,
    webhook_endpoint,
    workflow,
)


def _mark(ctx: Context, point: str, **facts: Any) -> None:
    """Every pass notes it, so the first note tells when the run got there."""
    ledger.note(settings.FOLDER, "mark", run=ctx.run_id, point=point, **facts)


@webhook_endpoint(verifier="anyone", delivery_id=lambda request, event: event["run"])
def provider(request: HttpRequest, event: dict[str, Any]) -> None:
    signal(event["run"], "event")
    time.sleep(event["hold"])


@workflow
def receiver(ctx: Context, plan: Plan) -> list[Any]:
    return [ctx.wait_for_signal(ctx.run_id) for _ in range(2)]


@step(atomic=True)
def acknowledge(number: int, turn: int) -> str:
    return str(Receipt.objects.create(number=number, turn=turn))


def ail(number: int) -> str:
    ledger.note(settings.FOLDER, "mark", run=plans.run_id(number), point="ail", key=current_step().idempotency_key)
    if not Action.objects.filter(number=number, kind="retry").exists():
        raise ValueError("until it is retried")
    return "well"


@workflow
def ward(ctx: Context, number: int) -> None:
    ctx.step(acknowledge, number, 1)
    ctx.step(ail, number)


@workflow
def patient(ctx: Context, plan: Plan) -> None:
    """Its child fails it until it is retried. With a twist a step follows the failure, so the retry is forced."""
    ctx.step(acknowledge, plan["number"], 0)
    try:
        ctx.start_child(ward, plan["number"]).wait()
    finally:
        if plan["twist"]:
            ctx.step(acknowledge, plan["number"], 2)


@workflow
def holder(ctx: Context, plan: Plan) -> Any:
    """It is rewound while its heir waits on the same token."""
    return ctx.wait_for_signal(ctx.run_id.removesuffix("/heir"))


@workflow
def recurring(ctx: Context, due: datetime) -> None:
    """Every other one outlasts the interval."""
    _mark(ctx, "before", due=round(due.timestamp() * 1e6))
    ctx.sleep(1200 if due.second % 2 else 1)
    _mark(ctx, "after")
