"""Tasks, in a module that nothing imports at start-up. It needs Django 6."""

import asyncio

from django.tasks import task

from tests.app.flows.worker import mark, pass_gate
from tests.app.models import Mark


@task
def echo(*args, **kwargs):
    return [args, kwargs]


@task
def note(key):
    mark(key)


@task(takes_context=True)
def flaky(context, failures):
    if context.attempt <= failures:
        raise ValueError(f"attempt {context.attempt}")
    result = context.task_result
    return {"id": result.id, "status": result.status, "errors": len(result.errors), "priority": result.task.priority}


@task(takes_context=True)
async def awaiting(context, key):
    await asyncio.sleep(0)
    await Mark.objects.acreate(key=key)
    if context.attempt == 1:
        raise KeyError(key)
    return context.attempt


@task
def unstorable(kind):
    mark(kind)
    return {"set": {1}, "nan": float("nan")}[kind]


@task
def leaves():
    raise SystemExit(3)


@task
def gated(gate):
    return pass_gate(gate)


@task
def chain(key):
    return note.enqueue(key).id


@task
def interrupted():
    raise KeyboardInterrupt


def plain():
    mark("plain")


renamed = task(plain)
