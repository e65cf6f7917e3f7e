"""The workflows of the scenes and of the schedules, and the provider's endpoint."""

import secrets
import time
from datetime import datetime
from functools import partial
from typing import Any

from django.conf import settings
from django.db.models import Q
from django.http import HttpRequest

from chaos import ledger, plans, scenes
from chaos.project.models import Action, Parcel, Receipt
from chaos.scenes import Plan
from django_durable import (
    ApprovalClosedError,
    Context,
    SignalTimeoutError,
    current_step,
    signal,
    step,
    webhook_endpoint,
    workflow,
)


def _mark(ctx: Context, point: str, **facts: Any) -> None:
    """Every pass notes it, so the first note tells when the run got there."""
    ledger.note(settings.FOLDER, "mark", run=ctx.run_id, point=point, **facts)


@workflow
def subscriber(ctx: Context, plan: Plan) -> list[Any]:
    """With a twist, it continues as new after its first message."""
    _mark(ctx, "before")
    news, heard = ctx.subscribe(plan["topic"]), list(plan.get("heard", []))
    _mark(ctx, "after")
    while not (heard and heard[-1]["number"] == plan["number"] and heard[-1]["is_last"]):
        if plan["twist"] and len(heard) == 1 and "heard" not in plan:
            ctx.continue_as_new({**plan, "heard": heard})
        heard.append(news.wait())
    return heard


def read_status(number: int) -> str:
    return Parcel.objects.get(pk=number).status


@workflow
def watcher(ctx: Context, plan: Plan) -> str | None:
    """It rechecks only after an hour, so a save that it misses leaves it unfinished."""
    _mark(ctx, "before")
    try:
        ctx.wait_until(Parcel, plan["number"], Q(status="paid"), timeout=f"{plan['size']}ms" if plan["twist"] else None)
    except SignalTimeoutError:
        return None
    return ctx.step(read_status, plan["number"])


@workflow
def ballot(ctx: Context, plan: Plan) -> list[int] | None:
    try:
        decision = ctx.request_approval("Go?", quorum=2, exclude=[scenes.EXCLUDED]).wait()
    except ApprovalClosedError:
        return None
    return [each.user_id for each in decision.votes]


@webhook_endpoint(verifier="anyone", delivery_id=lambda request, event: event["run"])
def provider(request: HttpRequest, event: dict[str, Any]) -> None:
    signal(event["run"], "event")
    time.sleep(event["hold"])


@workflow
def receiver(ctx: Context, plan: Plan) -> list[Any]:
    return [ctx.wait_for_signal(ctx.run_id) for _ in range(2)]


@workflow
def latecomer(ctx: Context, plan: Plan) -> Any:
    ctx.sleep(plan["size"])
    return ctx.wait_for_signal(ctx.run_id)


@step(atomic=True)
def acknowledge(number: int, turn: int) -> str:
    return str(Receipt.objects.create(number=number, turn=turn))


@workflow
def restarter(ctx: Context, plan: Plan) -> None:
    """It takes one signal in each of its lives."""
    ctx.step(acknowledge, plan["number"], ctx.wait_for_signal(ctx.run_id))
    ctx.sleep(plan["size"] // 4 + 1)


@step(retries=1, backoff="20ms", retry_on=(ConnectionError,))
def narrate(plan: Plan) -> str:
    nonce = secrets.token_hex(8)
    for index in range(scenes.CHUNKS):
        current_step().emit([nonce, index])
        time.sleep(plan["size"] / scenes.CHUNKS / 1000)
        if plan["twist"] and index == 2 and current_step().attempt == 1:
            raise ConnectionError
    return nonce


@workflow
def narrator(ctx: Context, plan: Plan) -> list[str]:
    """Its two steps emit at once. With a twist, their first attempts fail halfway."""
    return ctx.parallel([partial(ctx.step, narrate, plan)] * 2)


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
