"""Workflows for tests that use real processes. Each test module's are in a module of their own here."""

from django_durable import step, workflow
from tests.app.models import Mark


def mark(key):
    Mark.objects.create(key=key)


@step(atomic=True)
def mark_once(key):
    mark(key)


@workflow
def three_waits(ctx, token: str):
    ctx.step(mark, "first")
    ctx.sleep("300ms")
    ctx.step(mark_once, "second")
    return ctx.wait_for_signal(token, timeout="1h")
