"""Workflows that hear broadcasts and saves, or are restarted by signals."""

from django.db.models import Q

from django_durable import workflow
from tests.app.flows.worker import mark_once
from tests.app.models import Mark


@workflow
def hears(ctx, topic: str):
    return list(iter(ctx.subscribe(topic).wait, "stop"))


@workflow
def watches(ctx, pk: int):
    ctx.wait_until(Mark, pk, Q(key="paid"))


@workflow
def takes_one(ctx):
    ctx.step(mark_once, ctx.wait_for_signal(ctx.run_id))
