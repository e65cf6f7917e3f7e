"""The workflows of the runs in tests/stored. They stand for users' code, and so must keep working as they are."""

from dataclasses import dataclass
from decimal import Decimal

from django import forms

from django_durable import Context, SignalTimeoutError, create_workflow, current_step, step, workflow
from tests.app.flows.worker import mark


@dataclass
class Price:
    amount: Decimal


class NoteForm(forms.Form):
    note = forms.CharField()


def quote() -> Price:
    mark("quoted")
    return Price(Decimal("1.10"))


@step(retries=1, backoff="1h")
def second_time_lucky() -> str:
    if current_step().attempt == 1:
        raise ConnectionError(current_step().idempotency_key)
    return current_step().idempotency_key


@step(cluster="reports")
def elsewhere() -> str:
    return "elsewhere"


@workflow
def stored_child(ctx: Context, hours: int) -> Decimal:
    ctx.sleep(f"{hours}h")
    return Decimal(hours)


stored_chain = create_workflow("stored_chain").step("one", lambda s: 1).wait_for_signal("two", "chain")


@workflow
def stored(ctx: Context, kind: str):
    price, moment, key = ctx.step(quote), ctx.now(), ctx.uuid()
    ctx.set_event("began", [str(key), moment.year])
    assert price == Price(Decimal("1.10")) and ctx.patched("always")
    ctx.compensate(mark, f"undone {kind}")
    match kind:
        case "sleep":
            ctx.sleep("1h")
            return ctx.wait_for_signal("buffered")
        case "signal" | "delivered" | "replaced" | "cancelled":
            return ctx.wait_for_signal(kind)
        case "bounded":
            try:
                ctx.wait_for_signal(kind, timeout="1h")
            except SignalTimeoutError:
                return ctx.on_update("early")
        case "update":
            return ctx.on_update("u")
        case "webhook":
            return ctx.webhook().wait()
        case "approval":
            return ctx.request_approval("Go?", form=NoteForm, groups=["finance"], timeout="1d").wait().data
        case "any":
            return ctx.wait_for_any({"token": kind, "hook": ctx.webhook()})
        case "backoff":
            return ctx.step(second_time_lucky)
        case "cluster":
            return ctx.step(elsewhere)
        case "child":
            return ctx.start_child(stored_child, 1).wait()
        case "map":
            return ctx.map(stored_child, [0, 1, 2], concurrency=1)
        case "undo":
            ctx.compensate(second_time_lucky)
            raise ValueError("as planned")
