"""Steps and workflows under limits. Each execution of a step notes when it enters, and when it leaves."""

import secrets
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from math import inf
from typing import Any

from django.conf import settings

from chaos import ledger
from chaos.limit_plans import RUN_LIMITS, STEP_LIMITS, Plan, Terms
from chaos.project.models import Action
from django_durable import AsyncContext, ChildError, Context, Limit, RetryAfter, current_step, step, workflow

# Milliseconds.
_RETRY_AFTER = 250
# A time before this pass took a turn for the step, or checked its lease for it.
_asked: ContextVar[int] = ContextVar("asked")
# Seconds. SQLite's one lock can hold up any worker's heartbeat past the lease, with no fault to show for it.
_LONGEST = 0.3 if "sqlite" in settings.DATABASES["default"]["ENGINE"] else inf


def _limit(name: str, terms: Terms) -> Limit:
    rate = f"{terms.rate}/{terms.period}ms" if terms.rate else None
    return Limit(name, concurrency=terms.concurrency, rate=rate, key=lambda given: given["key"])


def _execute(work: Plan) -> str:
    info, nonce = current_step(), secrets.token_hex(8)
    note = partial(ledger.note, settings.FOLDER, nonce=nonce)
    note(
        "enter", **work, asked=_asked.get(), run=info.run_id, attempt=info.attempt, idempotency_key=info.idempotency_key
    )
    try:
        time.sleep(min(work["size"] / 1000, _LONGEST))
        _make_trouble(work)
    except RetryAfter:
        note("leave", returned=False, retry_after=_RETRY_AFTER)
        raise
    except BaseException:
        note("leave", returned=False)
        raise
    note("leave", returned=True)
    return nonce


def _make_trouble(work: Plan) -> None:
    info = current_step()
    match work["trouble"]:
        case "flaky" if info.attempt == 1:
            raise ConnectionError
        # No attempt is used, so the step has to remember by itself.
        case "refused" if not (refusal := settings.FOLDER / f"refused-{info.idempotency_key}").exists():
            refusal.touch()
            raise RetryAfter(f"{_RETRY_AFTER}ms")
        case "broken" if not Action.objects.filter(number=work["number"], kind="retry").exists():
            raise ValueError("until it is retried")
        case "bad":
            raise ValueError("as planned")


def _step(limit: Limit | None) -> Callable[[Plan], str]:
    @step(limit=limit, retries=1, backoff="20ms", retry_on=(ConnectionError,))
    def execute(work: Plan) -> str:
        return _execute(work)

    return execute


_STEPS = {None: _step(None), **{name: _step(_limit(name, terms)) for name, terms in STEP_LIMITS.items()}}


def take_back(work: Plan) -> list[str]:
    return [_execute(work), work["call"]]


def _described(plan: Plan, work: Plan) -> Plan:
    """Return a step's argument, and note the time for it."""
    _asked.set(ledger.now())
    return {**work, **{each: plan[each] for each in ("workflow", "number", "key", "lap")}}


def _perform(ctx: Any, plan: Plan, operation: Plan) -> Any:
    """In an async workflow, the result is still to be awaited."""

    def call(work: Plan) -> Any:
        return ctx.step(_STEPS[work["limit"]], _described(plan, work))

    calls = [partial(call, work) for work in operation["works"]]
    match operation["kind"]:
        case "step":
            return calls[0]()
        case "sleep":
            return ctx.sleep(operation["size"])
        case "parallel":
            return ctx.parallel(calls)
        case "race":
            return ctx.race(dict(enumerate([*calls, partial(ctx.sleep, operation["size"])])))
        case _:
            inputs = [{**_described(plan, work), "workflow": "item"} for work in operation["works"]]
            return ctx.map(item, inputs, concurrency=3, return_exceptions=True)


def _end(ctx: Any, plan: Plan, outputs: list[Any]) -> list[Any]:
    """The result is what each map of the last lap gave, with None for a failure."""
    if plan["lap"] + 1 < len(plan["laps"]):
        ctx.continue_as_new({**plan, "lap": plan["lap"] + 1})
    if plan["fails"]:
        raise ValueError("as planned")
    maps = [output for each, output in zip(plan["laps"][-1], outputs, strict=True) if each["kind"] == "map"]
    return [[None if isinstance(each, ChildError) else each for each in output] for output in maps]


@workflow(limit=_limit("item", RUN_LIMITS["item"]))
def item(ctx: Context, work: Plan) -> str:
    return ctx.step(_STEPS[None], _described(work, work))


@workflow(limit=_limit("in_turn", RUN_LIMITS["in_turn"]))
def in_turn(ctx: Context, plan: Plan) -> list[Any]:
    first, *others = plan["laps"][plan["lap"]]
    outputs = [_perform(ctx, plan, first)]
    # A run that has been undone cannot be retried.
    if not plan["is_retried"]:
        work = {"limit": None, "size": 30, "trouble": None, "call": f"{plan['lap']}.undo"}
        ctx.compensate(take_back, _described(plan, work))
    return _end(ctx, plan, outputs + [_perform(ctx, plan, each) for each in others])


@workflow
def throttled(ctx: Context, plan: Plan) -> list[Any]:
    return _end(ctx, plan, [_perform(ctx, plan, each) for each in plan["laps"][plan["lap"]]])


@workflow
async def throttled_tasks(ctx: AsyncContext, plan: Plan) -> list[Any]:
    return _end(ctx, plan, [await _perform(ctx, plan, each) for each in plan["laps"][plan["lap"]]])
