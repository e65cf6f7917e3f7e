"""Workflows whose replay in another process is at stake."""

from decimal import Decimal

from django_durable import Context, workflow
from tests.app.flows.worker import mark, pass_gate
from tests.app.models import Mark


@workflow
def mails_a_set(ctx, addresses):
    for number, address in enumerate(set(addresses)):
        if number == len(addresses) // 2:
            ctx.wait_for_signal("halfway")
        ctx.step(mark, address)


@workflow
def counts_a_set(ctx, addresses):
    count = ctx.step(lambda unique, by_address: len(unique), set(addresses), dict.fromkeys(set(addresses)))
    ctx.wait_for_signal("halfway")
    return count


def price_of(order):
    return Decimal(order.key)


@workflow
def prices_at_gate(ctx: Context, order: Mark, gate: str, *, express: bool = False) -> str:
    amount = ctx.step(price_of, order)
    ctx.step(pass_gate, gate)
    return f"{amount * 2} for {order.pk}, express: {express}"
