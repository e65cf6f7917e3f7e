"""Right and wrong calls. mypy and pyright must each reject exactly the lines that are marked as wrong."""

from decimal import Decimal
from typing import Any, assert_type

from django.contrib.auth.models import User

from django_durable import AsyncContext, ChildError, Context, Workflow, start, workflow
from django_durable.models import Run


@workflow
def fulfil(ctx: Context, user: User, coupon: str | None, *, express: bool = False) -> str:
    return "done"


@workflow(name="double")
def double(ctx: Context, amount: Decimal, times: int = 2) -> Decimal:
    return amount * times


@workflow
async def tidy(ctx: AsyncContext) -> int:
    return 1


def view(user: User) -> None:
    run = fulfil.start(user, "SPRING", express=True)
    assert_type(run, Run)
    fulfil.start(user=user, coupon=None)
    fulfil.using(run_id="order-1", subject=user, priority=50).start(user, None)
    tidy.start()
    start(fulfil, {"user": user, "coupon": None})
    assert_type(run.checkpoints.count(), int)
    assert_type(run.children.get(), Run)
    fulfil.start(user)  # wrong
    fulfil.start("ann", None)  # wrong
    fulfil.start(user, None, True)  # wrong
    fulfil.start(user, None, fast=True)  # wrong
    fulfil.using(priority="high")  # wrong
    fulfil.using(priority=50).start(user, 5)  # wrong
    tidy.start(1)  # wrong


async def async_view(user: User) -> None:
    await fulfil.astart(user, None)
    await fulfil.using(delay="1h").astart(user, None)
    await fulfil.astart(user, 5)  # wrong


def annotated(returns_text: Workflow[str], any_workflow: Workflow[Any]) -> None:
    annotated(fulfil, double)
    annotated(double, double)  # wrong


@workflow
def parent(ctx: Context, user: User) -> None:
    assert_type(ctx.start_child(fulfil, user, None, express=True).wait(), str)
    assert_type(ctx.start_child(double, input=Decimal(1)).wait(), Decimal)
    assert_type(ctx.start_child(tidy).wait(), int)
    assert_type(ctx.map(double, [Decimal(1)]), list[Decimal])
    assert_type(ctx.map(double, [Decimal(1)], return_exceptions=True), list[Decimal | ChildError])
    assert_type(ctx.map(fulfil, [{"user": user, "coupon": None}], concurrency=2), list[str])
    assert_type(fulfil(ctx, user, None), str)
    assert_type(ctx.random().random(), float)
    ctx.start_child("by name", 1, two=2)
    ctx.map("by name", [1])
    ctx.start_child(fulfil, user)  # wrong
    ctx.start_child(fulfil, user, 5)  # wrong
    ctx.start_child(double, "1")  # wrong
    ctx.start_child(tidy, 1)  # wrong
    ctx.map(double, ["1"])  # wrong
    ctx.map(parent, [{"user": user}])  # wrong
    ctx.map(fulfil, [user])  # wrong
    fulfil(ctx, user)  # wrong


@workflow
async def async_parent(ctx: AsyncContext, user: User) -> None:
    assert_type(await (await ctx.start_child(fulfil, user, None)).wait(), str)
    assert_type(await ctx.map(double, [Decimal(1)]), list[Decimal])
    assert_type(await tidy(ctx), int)
    await ctx.start_child(fulfil, 5, None)  # wrong
    await ctx.map(double, ["1"])  # wrong
