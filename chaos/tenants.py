"""`python -m chaos.tenants SEED RUNS`: acts for several tenants on invoices of the same names."""

import random
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count

import django
from django.conf import settings
from django.db import transaction

import django_durable as durable
from chaos.pauser import persist
from chaos.project.tenancy import Accounts

TENANTS = ("a", "b", None)
_LEAST_ROUNDS = 6
# How many rounds pass between an invoice's start and its payment.
_DELAY = 2


def _once(number: int, tenant: str | None, kind: str, action: Callable[[], object]) -> None:
    from chaos.project.models import InvoiceAction

    def attempt() -> None:
        with Accounts().activate(tenant), transaction.atomic():
            if InvoiceAction.objects.get_or_create(number=number, tenant=str(tenant), kind=kind)[1]:
                action()

    persist(attempt)


def _customer(number: int) -> object:
    """Return the subject of every tenant's invoice with this number."""
    from chaos.project.models import Settlement

    return Settlement(pk=number)


def _start(number: int) -> None:
    options = {"run_id": f"invoice-{number}", "subject": _customer(number), "labels": {"number": number}}
    for tenant in TENANTS:
        _once(number, tenant, "start", partial(durable.start, "invoice", number, **options))


def _wait_for_subscriptions(number: int) -> None:
    from django_durable.models import Subscriber

    give_up = time.monotonic() + 45
    subscribers = Subscriber.objects.all_tenants().filter(topic__endswith=f"news:{number}")
    while time.monotonic() < give_up and subscribers.count() < len(TENANTS):
        time.sleep(0.05)


def _pay(number: int, tenant: str | None) -> None:
    durable.signal(f"paid:{number}", str(tenant), idempotency_key="once")
    durable.broadcast(f"news:{number}", str(tenant))


def _finish(draw: random.Random, number: int) -> None:
    """Have each tenant pay, cancel or forget its invoice."""
    persist(partial(_wait_for_subscriptions, number))
    for tenant in draw.sample(TENANTS, len(TENANTS)):
        actions = {
            "pay": partial(_pay, number, tenant),
            "cancel": partial(durable.cancel, f"invoice-{number}"),
            "forget": partial(durable.forget, _customer(number), all_tenants=False),
        }
        (kind,) = draw.choices(list(actions), [4, 1, 1])
        _once(number, tenant, kind, actions[kind])


def main() -> None:
    django.setup()
    seed, runs = map(int, sys.argv[1:])
    draw = random.Random(f"{seed}:tenants")
    for number in count():
        if number >= _LEAST_ROUNDS and int((settings.FOLDER / "released").read_text()) >= runs:
            break
        _start(number)
        if number >= _DELAY:
            _finish(draw, number - _DELAY)
        time.sleep(draw.uniform(0.1, 0.7))
    for left in range(number - _DELAY, number):
        _finish(draw, left)


if __name__ == "__main__":
    main()
