"""What an agent waits for: a person's decision on a tool call, and pydantic-ai's external events."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import Any

from pydantic import JsonValue
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolCallPart, ToolDenied
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter, durable_unit_scope

from django_durable import ApprovalClosedError, AsyncContext, ConfigError, Decision, SignalTimeoutError
from django_durable.contrib.pydantic_ai import places, steps

Approving = steps.Options | Callable[[RunContext[Any], ToolCallPart], steps.Options]
Notify = Callable[[Any, Any], object]

_checked = partial(steps.checked, what="approval=", like=AsyncContext.request_approval, but=("self",))


class Approvals:
    """Turns the tool calls that need approval into the workflow's approval requests."""

    def __init__(self, options: Approving, notify: Notify | None) -> None:
        if not (notify is None or callable(notify)):
            raise ConfigError(f"notify={notify!r} is not a function. Give a step that takes deps and the approval.")
        self._options = options if callable(options) else _checked(options)
        self._notify = notify

    async def settle(self, agent: str, run: RunContext[Any], requests: DeferredToolRequests) -> DeferredToolResults:
        """Request approval for all the calls at once, and return the results when the last is decided."""
        failed = asyncio.Event()
        try:
            decisions = await asyncio.gather(
                *(self._ask(agent, run, requests, call, failed) for call in requests.approvals)
            )
        except Exception:
            failed.set()
            raise
        by_id = {call.tool_call_id: each for call, each in zip(requests.approvals, decisions, strict=True)}
        return requests.build_results(
            approvals={key: _answer(each) for key, each in by_id.items()},
            metadata={key: each.data for key, each in by_id.items() if each is not None and each.data},
            answered_by={key: each.username for key, each in by_id.items() if each is not None},
        )

    async def _ask(
        self,
        agent: str,
        run: RunContext[Any],
        requests: DeferredToolRequests,
        call: ToolCallPart,
        failed: asyncio.Event,
    ) -> Decision | None:
        """Request approval for one call, and wait. Return None if the request expires or is withdrawn."""
        ctx = places.workflow_context()
        key = call.tool_call_id
        # Show the arguments that the tool will get, which may differ from what the model sent.
        arguments = requests.validated_args.get(key, call.args_as_dict())
        defaults: dict[str, Any] = {
            "title": f"Let {agent} call {call.tool_name}?",
            "details": {**requests.metadata.get(key, {}), **arguments},
        }
        given = _checked(self._options(run, call)) if callable(self._options) else self._options
        approval = await ctx.request_approval(**{**defaults, **given})
        try:
            if self._notify:
                await ctx.step(self._notify, run.deps, approval)
            return await approval.wait()
        except ApprovalClosedError:
            return None
        except asyncio.CancelledError:
            # Withdraw the request, since the workflow may go on without the agent and a decision would then do nothing.
            # But after a failure, the cancellation comes from the run's end, and a withdrawal would keep a retry from
            # resuming the run.
            if not failed.is_set():
                await approval.close()
            raise


def _answer(decision: Decision | None) -> bool | ToolDenied:
    """Convert a decision to what pydantic-ai expects: True, or a denial with a message for the model."""
    if decision is None:
        return ToolDenied("The call was not approved: the request expired or was withdrawn.")
    return decision.approved or ToolDenied(f"The call was rejected. {decision.comment}".strip())


class Signals(ExternalEventWaiter):
    """Waits for pydantic-ai's external events as signals. An event's resume token is the signal's token."""

    def __init__(self, agent: str) -> None:
        self._agent = agent

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        ctx = places.workflow_context()
        token = f"agent:{await ctx.uuid()}"

        async def hand_over() -> JsonValue:
            with durable_unit_scope():
                return await ask(token)

        answer: JsonValue = await steps.run_step(f"{self._agent}.ask.{name}", hand_over, {})
        try:
            return await ctx.wait_for_signal(token, timeout=timeout) if answer is None else answer
        except SignalTimeoutError as error:
            raise ExternalEventError(f"No answer to {name} came within {timeout}.") from error
