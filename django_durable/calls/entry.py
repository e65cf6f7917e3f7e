"""Calls a workflow's function with the `ctx` of its kind."""

import contextvars
import traceback
from collections.abc import Coroutine
from functools import partial
from typing import Any

from django.core.exceptions import SynchronousOnlyOperation

from django_durable.calls import timers
from django_durable.calls.async_context import AsyncContext
from django_durable.calls.context import Context
from django_durable.definition.definitions import Definition
from django_durable.definition.parameters import Arguments
from django_durable.errors import ConfigError
from django_durable.replay import guard
from django_durable.replay.loop import Loop
from django_durable.replay.passes import Pass
from django_durable.replay.scheduler import Scheduler
from django_durable.replay.stamps import Stamps
from django_durable.replay.work import step_at_work
from django_durable.store import runs

_context: contextvars.ContextVar[tuple[Pass, Context | AsyncContext]] = contextvars.ContextVar("django_durable.ctx")


def current_context() -> Context | AsyncContext | None:
    """The `ctx` of the workflow whose code is running. None in a step, and outside a run."""
    current, ctx = _context.get((None, None))
    return None if (step := step_at_work.get(None)) and step.current is current else ctx


@guard.runs_workflow_code
def call_workflow(current: Pass, workflow: Definition, arguments: Arguments) -> Any:
    _begin_checks(current, workflow)
    ctx = Context(current)
    if not workflow.is_async:
        _context.set((current, ctx))
        return workflow.fn(ctx, *arguments.args, **arguments.kwargs)
    return _call_async_workflow(current, workflow, arguments, ctx)


def _begin_checks(current: Pass, workflow: Definition) -> None:
    if workflow.code.findings:
        current.broke_rule("\n".join(map(str, workflow.code.findings)))
    if current.run.has_format_3_rules:
        current.stamps = Stamps(current.history, current.origin, workflow.code.digest)
    guard.begin(current)


def _call_async_workflow(current: Pass, workflow: Definition, arguments: Arguments, ctx: Context) -> Any:
    with current.guarded():
        began_at = runs.first_checkpoint_at(current.run.run_id) if current.history.length else current.run.now
    scheduler = Scheduler(current, origin=began_at)
    loop = Loop(scheduler, partial(timers.loop_timer, current))  # type: ignore[abstract]
    _context.set((current, async_ctx := AsyncContext(ctx, loop)))

    @guard.runs_workflow_code
    async def main() -> Any:
        try:
            result = await workflow.fn(async_ctx, *arguments.args, **arguments.kwargs)
        except SynchronousOnlyOperation as error:
            # Django has refused the query before the guard could see it.
            current.broke_rule(guard.describe(list(traceback.walk_tb(error.__traceback__))[::-1], guard.QUERY))
            raise ConfigError(
                "An async workflow made a query. Move it into a function, and await ctx.step(that)."
            ) from error
        if isinstance(result, Coroutine):
            result.close()
            raise ConfigError("The workflow returned a call that it never awaited. Write `return await ...`.")
        return result

    return loop.run(main())
