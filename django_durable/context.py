"""`ctx`, which joins the kernel's calls and every feature's in one typed object."""

import contextvars
from functools import partial
from typing import Any

from django_durable.definition.definitions import Definition
from django_durable.definition.parameters import Arguments
from django_durable.engine import guard
from django_durable.engine.current_attempt import running_attempt
from django_durable.engine.hooks import WorkflowCaller
from django_durable.engine.passes import Pass
from django_durable.features.approvals.context import ApprovalContext, AsyncApprovalContext
from django_durable.features.branches import async_workflows
from django_durable.features.branches.context import AsyncBranchContext, BranchContext
from django_durable.features.broadcasts.context import AsyncBroadcastContext, BroadcastContext
from django_durable.features.children.context import AsyncChildContext, ChildContext
from django_durable.features.labels.context import AsyncLabelContext, LabelContext
from django_durable.features.rows.context import AsyncRowContext, RowContext
from django_durable.features.updates.context import AsyncUpdateContext, UpdateContext
from django_durable.features.webhooks.context import AsyncWebhookContext, WebhookContext


class Context(
    ApprovalContext,
    BranchContext,
    BroadcastContext,
    ChildContext,
    LabelContext,
    RowContext,
    UpdateContext,
    WebhookContext,
):
    """A workflow's first argument. Each call takes the next position in the run's history."""


class AsyncContext(
    AsyncApprovalContext,
    AsyncBranchContext,
    AsyncBroadcastContext,
    AsyncChildContext,
    AsyncLabelContext,
    AsyncRowContext,
    AsyncUpdateContext,
    AsyncWebhookContext,
):
    """An async workflow's first argument. It has the methods of `Context`, which describes each.

    The calls that make a checkpoint are awaited.
    """

    _ctx: Context


_context: contextvars.ContextVar[tuple[Pass, Context | AsyncContext]] = contextvars.ContextVar("django_durable.ctx")


def current_context() -> Context | AsyncContext | None:
    """Return the `ctx` of the workflow whose code is running, or None in a step or outside a run."""
    current, ctx = _context.get((None, None))
    step = running_attempt.get(None)
    is_in_step = step and step.current is current
    return None if is_in_step else ctx


class _Caller(WorkflowCaller):
    """Calls a workflow's function with a `Context`, or on an event loop with an `AsyncContext`."""

    @guard.runs_workflow_code
    def call(self, current: Pass, workflow: Definition, arguments: Arguments) -> Any:
        ctx = Context(current)
        if not workflow.is_async:
            _context.set((current, ctx))
            return workflow.fn(ctx, *arguments.args, **arguments.kwargs)
        loop = async_workflows.new_loop(current)
        async_ctx = AsyncContext(ctx, loop)
        _context.set((current, async_ctx))
        return async_workflows.run(loop, partial(workflow.fn, async_ctx, *arguments.args, **arguments.kwargs))


HOOKS = (_Caller(),)
