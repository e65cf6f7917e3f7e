"""An order that needs approval, and an express order that can be cancelled for a while."""

from decimal import Decimal

from django_durable import Context, SignalTimeoutError, step, workflow
from testproject.shop.models import Order


@workflow
def fulfil(ctx: Context, order_id: int) -> str:
    ctx.step(charge, order_id)
    ctx.sleep("5s", name="fraud-check")
    ctx.step(set_status, order_id, "needs approval")
    try:
        decision = ctx.wait_for_signal(f"approve:{order_id}", timeout="3 days")
        outcome = "approved" if decision["approved"] else "rejected"
    except SignalTimeoutError:
        outcome = "expired"
    outcome = ctx.step(settle, order_id, outcome)
    if outcome != "approved":
        ctx.step(refund, order_id)
    return ctx.step(set_status, order_id, outcome)


@workflow
def express(ctx: Context, order_id: int) -> str:
    ctx.step(charge, order_id)
    ctx.compensate(refund, order_id)
    try:
        ctx.wait_for_signal(f"cancel:{order_id}", timeout="20s")
    except SignalTimeoutError:
        # If the child fails, so does this run, and the refund above is made.
        return ctx.start_child(ship, order_id).wait()
    ctx.step(refund, order_id)
    return ctx.step(set_status, order_id, "cancelled")


@workflow
def ship(ctx: Context, order_id: int) -> str:
    ctx.step(book_courier, order_id)
    return ctx.step(set_status, order_id, "shipped")


@step(atomic=True)
def charge(order_id: int) -> Decimal:
    order = Order.objects.get(pk=order_id)
    set_status(order_id, "charged")
    # A run that is rewound comes here again.
    return paid_for(order) or order.payments.create(amount=order.amount).amount


@step(atomic=True)
def refund(order_id: int) -> Decimal:
    order = Order.objects.get(pk=order_id)
    set_status(order_id, "refunded")
    paid = paid_for(order)
    return paid and order.payments.create(amount=-paid).amount


def paid_for(order: Order) -> Decimal:
    return sum((payment.amount for payment in order.payments.all()), Decimal(0))


def settle(order_id: int, outcome: str) -> str:
    """The shop's buttons write their decision to the row, and have then said that it stands."""
    Order.objects.filter(pk=order_id, status="needs approval").update(status=outcome)
    return Order.objects.get(pk=order_id).status


@step(retries=2)
def book_courier(order_id: int) -> None:
    if "piano" in Order.objects.get(pk=order_id).item.lower():
        raise ConnectionError("The courier does not carry pianos.")


def set_status(order_id: int, status: str) -> str:
    Order.objects.filter(pk=order_id).update(status=status)
    return status
