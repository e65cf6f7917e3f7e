"""Workflows whose steps meet the limits of a connection, a pool or a pooler."""

import time

from django.db import connection, transaction

from django_durable import Limit, step, workflow
from tests.app.flows.worker import pass_gate
from tests.app.models import Mark


def note(path):
    """Stands for an e-mail: an effect that no transaction takes back."""
    with open(path, "a") as file:
        file.write("x")


@workflow
def mails_and_saves(ctx, path: str):
    def send():
        note(path)
        with transaction.atomic():
            count = Mark.objects.count()
            time.sleep(0.005)
            Mark.objects.create(key=str(count))

    ctx.step(send)


@workflow
def idles(ctx, path: str):
    def idle():
        note(path)
        Mark.objects.count()
        time.sleep(0.8)
        Mark.objects.count()

    ctx.step(idle)


@workflow
def idles_after_a_step(ctx, path: str):
    def idle():
        note(path)
        time.sleep(0.8)
        return Mark.objects.count()

    ctx.step(Mark.objects.count)
    return ctx.step(idle)


@workflow
def holds_a_connection(ctx, path: str):
    def hold():
        note(path)
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_sleep(0.5)")

    ctx.step(hold)


@workflow
def sets_its_timeout(ctx):
    def change():
        with connection.cursor() as cursor:
            cursor.execute("SET lock_timeout = '7s'")
        Mark.objects.count()

    ctx.step(change)


@step(limit=Limit("one at the gate", concurrency=1))
def alone_at_gate(gate):
    pass_gate(gate)


@workflow
def limited_at_gate(ctx, gate: str):
    ctx.step(alone_at_gate, gate)


@workflow
def hands_out_a_hook(ctx):
    return ctx.webhook().url


@workflow
def returns_much(ctx, size: int):
    ctx.step(lambda: "x" * size)
