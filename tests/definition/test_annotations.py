"""Annotations are found behind any callable, and only those that are needed must resolve."""

import functools
import sys
import types
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any

import pytest
from asgiref.sync import sync_to_async

from django_durable import PayloadError, start, step, workflow


def price(amount, tax=0) -> Decimal:
    return Decimal(amount)


def doubles(rate, ctx, amount: Decimal, extra=None):
    return amount * 2


def decorated(fn):
    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return wrapper


@dataclass
class Till:
    amount: int = 5

    def __call__(self) -> "Decimal":
        return Decimal(self.amount)

    @decorated
    def total(self, amount=5) -> Decimal:
        return Decimal(amount)

    five = functools.partialmethod(total, 5)


class Descriptor(Till):
    def __get__(self, instance, owner): ...


@dataclass
class Doubler:
    amount: int = 0

    def __call__(self, ctx, amount: Decimal):
        return amount * 2


STEPS = {
    "partial": partial(price, 5),
    "nested partial": partial(decorated(partial(price, tax=1)), 5),
    "partial of a step": partial(step(price), 5),
    "named partial": functools.update_wrapper(partial(price, 5), price),
    "method": Till().total,
    "partial method": Till().five,
    "object": Till(),
    "object with __get__": Descriptor(),
    "partial of an object": partial(Till()),
    "cached": partial(functools.cache(price), 5),
    "made async": sync_to_async(partial(price, 5)),
}


@pytest.mark.parametrize("kind", STEPS)
def test_a_steps_result_keeps_its_type_however_the_step_is_wrapped(durable, kind):
    fn = STEPS[kind]
    forms = [fn, step(retries=1)(fn), decorated(fn), step(decorated(fn)), decorated(step(fn))]
    assert start(workflow(lambda ctx: [ctx.step(form) * 2 for form in forms])).wait().result == ["10"] * len(forms)


@pytest.mark.parametrize("wrap", [lambda fn: fn, decorated], ids=["bare", "decorated"])
@pytest.mark.parametrize(
    "fn", [partial(doubles, 1), partial(partial(doubles, extra=1), 1), Doubler(), Doubler().__call__]
)
def test_a_workflows_input_keeps_its_type_however_the_workflow_is_wrapped(durable, wrap, fn):
    assert start(workflow(name="job")(wrap(fn)), "5").wait().result == "10"


def test_a_workflow_made_from_a_partial_has_its_functions_name():
    assert workflow(partial(doubles, 1)).name == "doubles"


def test_a_decorator_may_declare_another_result(durable):
    @functools.wraps(price)
    def as_text(amount):
        return str(price(amount))

    as_text.__annotations__ = {"return": str}
    assert start(workflow(lambda ctx: ctx.step(step(as_text), 5) * 2)).wait().result == "55"


SOURCE = """
import decimal
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from shop import Order, Session

class Mixin:
    session: Session

@dataclass
class Line(Mixin):
    registry: ClassVar[dict[str, Order]] = {}
    price: Decimal

@dataclass
class Broken:
    order: Order

def price(order: Order, other: decimal.Missing = None) -> list[Line]:
    return [Line(Decimal(order))]

class Till:
    session: Session

    def __call__(self, order: Order | None) -> list[Line]:
        return price(order)

def flow(ctx: Session, amount: Decimal, unused: Order = None) -> Decimal:
    return amount * 2

def needs(ctx, order: Order): ...
def needs_many(ctx, orders: list[Order]): ...
def needs_field(ctx, broken: Broken): ...
"""
LAZY = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")


@pytest.fixture(params=["from __future__ import annotations", pytest.param("", marks=LAZY)], ids=["postponed", "lazy"])
def shop(request, monkeypatch):
    """A module whose annotations name types that are only imported for type checkers."""
    module = types.ModuleType("typed_shop")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(request.param + SOURCE, vars(module))
    return module


def test_a_steps_other_annotations_need_not_resolve(durable, shop):
    plain = [shop.price, partial(shop.price), shop.Till(), shop.Till().__call__]
    forms = [*plain, *map(step, plain), *map(decorated, plain)]
    run = start(workflow(lambda ctx: [ctx.step(form, 5)[0].price * 2 for form in forms])).wait()
    assert (run.error, run.result) == ("", ["10"] * len(forms))


@pytest.mark.parametrize("wrap", [lambda fn: fn, decorated, partial], ids=["bare", "decorated", "partial"])
def test_a_workflows_other_annotations_need_not_resolve(durable, shop, wrap):
    assert start(workflow(wrap(shop.flow)), "5").wait().result == "10"


@pytest.mark.parametrize("name", ["needs", "needs_many", "needs_field"])
def test_an_annotation_that_is_needed_and_does_not_resolve_is_named(durable, shop, name):
    job = workflow(decorated(getattr(shop, name)))
    with pytest.raises(PayloadError, match=f"The input of workflow \"{name}\" is annotated .*'Order' is not defined"):
        start(job, {})
