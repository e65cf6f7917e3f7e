"""Placing an order in the demo shop, and reading what became of it."""

from testproject.shop.models import Order


def order(client, item="Lamp", **fields):
    client.post("/orders/", {"item": item, "amount": "10", **fields})
    return Order.objects.latest("pk")


def outcome(placed):
    return Order.objects.get(pk=placed.pk).status, [each.amount for each in placed.payments.order_by("pk")]
