"""Tasks, in a module that nothing imports at start-up."""

import asyncio

import django

from django_durable import Limit, RetryAfter, step
from tests.app.flows.worker import mark, pass_gate
from tests.app.models import Mark

if django.VERSION >= (6,):
    from django.tasks import task
else:
    from django_tasks import task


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


@task(takes_context=True)
@step(retries=1, backoff="1m", retry_on=OSError, atomic=True)
def picky(context, errors):
    mark(f"attempt {context.attempt}")
    if context.attempt <= len(errors):
        raise {"os": OSError, "key": KeyError}[errors[context.attempt - 1]]


@task
@step(retries=0)
def never_again():
    raise ValueError


@task(takes_context=True)
@step(timeout="2s")
async def stalls_once(context):
    await asyncio.sleep(60 if context.attempt == 1 else 0)
    return context.attempt


@task(takes_context=True)
@step(timeout="2s")
def overruns_once(context, gate):
    if context.attempt == 1:
        pass_gate(gate)
    return context.attempt


@task(takes_context=True)
@step(limit=Limit("per shop", rate="1/m", key=lambda shop, note="": shop))
def rationed(context, shop, note=""):
    mark(f"{shop}{note}")


@task
def put_off():
    mark("asked")
    if Mark.objects.count() == 1:
        raise RetryAfter("1m")


def plain():
    mark("plain")


renamed = task(plain)
