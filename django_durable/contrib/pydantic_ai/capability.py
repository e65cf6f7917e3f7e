"""The capability that makes an agent durable. It implements pydantic-ai's interface for durable engines."""

from collections.abc import AsyncIterable, Callable, Mapping
from datetime import datetime
from typing import Any

from pydantic_ai import (
    AgentRunResult,
    AgentStreamEvent,
    DeferredToolRequests,
    DeferredToolResults,
    OutputRetriesExceeded,
    RunContext,
)
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import WrapRunHandler
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    ExternalEventWaiter,
    conversation_id_from_run_id,
    replay_scope,
)
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.tools import AgentDepsT

from django_durable import ConfigError, PayloadError
from django_durable.contrib.pydantic_ai import places, steps, streaming, waits


def _unstorable(error: Exception) -> PayloadError:
    return PayloadError(f"A result of the agent's cannot be stored: {error}. Return what pydantic can write as JSON.")


class Durability(BaseDurabilityCapability[AgentDepsT]):
    """In an async workflow, makes each model request and tool call a step. Elsewhere it does nothing."""

    engine_spec = DurabilityEngineSpec(
        engine_name="django-durable",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=JSON_CODEC,
        serialization_failure=_unstorable,
        # A workflow cannot hold a connection, so each step opens its own.
        toolset_lifecycles={
            "function": "enter-outside-durable",
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        tool_config_key=steps.METADATA_KEY,
        thread_wakeable_loop=False,
        _records_unit_failures=True,
    )
    _records_wrapper_toolset_leaves = True

    def __init__(
        self,
        *,
        approval: waits.Approving | None = None,
        notify: waits.Notify | None = None,
        model_step: steps.Options | None = None,
        tool_step: steps.Options | None = None,
        stream: bool = True,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        if not isinstance(stream, bool):
            raise ConfigError(f"stream={stream!r} is not a boolean. Use True or False.")
        self._streams = stream
        self._approvals = waits.Approvals(approval or {}, notify)
        self._model_step = {"cancellable": True, **steps.step_options(model_step or {}, "model_step=")}
        self._tool_step = steps.step_options(tool_step or {}, "tool_step=")

    @property
    def in_durable_context(self) -> bool:
        return bool(places.IN_WORKFLOW)

    def get_durable_operation_backend(self) -> steps.Backend:
        return steps.Backend(self.name, self._model_step, self._tool_step)

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await handler()
        token = steps.deps.set(ctx.deps)
        answer = streaming.Answer() if self._streams and not self._model_step.get("atomic") else None
        answer_token = streaming.answer.set(answer)
        try:
            with replay_scope():
                return await super().wrap_run(ctx, handler=handler)
        except OutputRetriesExceeded as error:
            # A validator has refused the last response too. No further request will withdraw its text.
            was_refused = answer and answer.key and error.tool_name is None
            if was_refused and places.workflow_context().patched("durable-withdraws-refused-text"):
                await steps.run_step(f"{self.name}.withdraw", streaming.withdraw_answer, {})
            raise
        finally:
            streaming.answer.reset(answer_token)
            steps.deps.reset(token)

    async def before_model_request(
        self, ctx: RunContext[AgentDepsT], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        answer = streaming.answer.get()
        if answer and self.in_durable_context:
            answer.before_request(ctx, request_context.messages)
        return await super().before_model_request(ctx, request_context)

    # Ids, times and patches, which must be the same on every pass.

    async def _get_default_run_id_for_inputs(self, get_inputs: Any) -> str | None:
        # A UUID and not a counter: pydantic-ai refuses an id that is already in the messages, which may outlive
        # continue_as_new.
        return str(await places.workflow_context().uuid()) if self.in_durable_context else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        if not self.in_durable_context:
            return None
        # Every agent run calls this method first, in its caller's task. In wrap_run(), the call below would miss the
        # hooks of other capabilities.
        places.keep_callbacks_inline()
        return conversation_id_from_run_id(run_id)

    def get_run_clock(self) -> Callable[[], datetime] | None:
        return places.read_clock if self.in_durable_context else None

    async def get_run_start_time(self, run_id: str) -> datetime | None:
        return await places.start_clock() if self.in_durable_context else None

    async def _patched(self, patch_id: str) -> bool:
        return places.workflow_context().patched(patch_id)

    def _rolls_up_child_workflow_usage(self) -> bool:
        # `usage.py` records a tool's usage as other engines record that of a child workflow.
        return True

    # Waiting.

    async def durable_sleep(self, seconds: float) -> None:
        await places.workflow_context().sleep(f"{max(seconds, 0):.3f}s", name=f"{self.name}.wait")

    def external_event_waiter(self) -> ExternalEventWaiter:
        return waits.Signals(self.name)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if self.in_durable_context and requests.approvals:
            return await self._approvals.settle(self.name, ctx, requests)
        return None

    def _handles_deferred_tool_calls(self, ctx: RunContext[AgentDepsT]) -> bool:
        return self.in_durable_context

    # Streaming. A model request uses one of these two methods, depending on whether anything else listens to the
    # agent's events.

    def get_wrapper_model(self, model: Model) -> Model | None:
        return streaming.Emitting(model) if self._streams and streaming.is_request.get() else None

    def _model_stream_event_handler(self) -> EventStreamHandler[AgentDepsT] | None:
        user_handler = super()._model_stream_event_handler()

        async def handle(ctx: RunContext[AgentDepsT], events: AsyncIterable[AgentStreamEvent]) -> None:
            emitted = streaming.emitting(events)
            if user_handler:
                await user_handler(ctx, emitted)
            async for _ in emitted:
                pass

        return handle if self._streams else user_handler
