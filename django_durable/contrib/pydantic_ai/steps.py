"""Runs each of pydantic-ai's durable operations as a step."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Literal

from pydantic_ai import durable_exec
from pydantic_ai.durable_exec import DurableOperationId, ModelRequestId, ToolsetCallToolId

from django_durable import ConfigError, current_step, step
from django_durable.contrib.pydantic_ai import failures, places, streaming, usage

Options = Mapping[str, Any]

METADATA_KEY = "durable"
# The deps of the running agent. Each step gets them as its only argument, so that a Limit's key can use them.
deps: ContextVar[Any] = ContextVar("django_durable.agent_deps", default=None)
_is_atomic: ContextVar[bool] = ContextVar("django_durable.atomic_tool", default=False)
# pydantic-ai turns these errors of a tool into results. After each, the tool may be called again.
_REFUSALS = ("model_retry", "validation_error", "tool_failed", "approval_required")


def _discarding_writes(call_tool: usage.Handler) -> usage.Handler:
    """Wrap a tool handler so that an atomic tool's writes are rolled back if it refuses its call."""

    async def call(parameters: Any) -> Any:
        result = await call_tool(parameters)
        if _is_atomic.get() and getattr(result, "kind", None) in _REFUSALS:
            current_step().discard_writes()
        return result

    return call


def checked(options: object, what: str, *, like: Callable[..., Any], but: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the options as a dict. Raise ConfigError unless each is a parameter of `like` that is not in `but`."""
    known = [name for name in inspect.signature(like).parameters if name not in but]
    if not isinstance(options, Mapping):
        raise ConfigError(f"{what} is {options!r}. Give a dict with any of: {', '.join(known)}.")
    unknown = [name for name in options if name not in known]
    if unknown:
        raise ConfigError(f"{what} has the unknown option {unknown[0]!r}. Use any of: {', '.join(known)}.")
    return dict(options)


def step_options(options: object, what: str) -> Options:
    """Validate and return options for `@step`. `what` names them in errors."""
    given = checked(options, what, like=step, but=("fn", "name"))
    step(**given)
    return given


async def run_step(name: str, body: Callable[[], Awaitable[Any]], options: Options, *, is_request: bool = False) -> Any:
    """Run `body` as a step of the current workflow. `is_request` marks a request to the model."""
    has_run = False

    async def attempt(deps: Any) -> Any:
        nonlocal has_run
        has_run = True
        streaming.is_request.set(is_request)
        _is_atomic.set(bool(options.get("atomic")))
        may_wait = is_request and bool(options.get("retries"))
        with places.in_step(), failures.encoding_model_errors(may_wait=may_wait):
            return await body()

    as_step = step(name=name, **{"retry_on": failures.Transient, **options})(attempt)
    try:
        with failures.rebuilding_model_errors():
            return await places.workflow_context().step(as_step, deps.get())
    finally:
        # Spans that cover only replayed steps are not exported again.
        durable_exec.record_durable_unit(executed=has_run)


class _StepNamer(durable_exec.JournalOperationNamer):
    """Gives short step names to model requests and tool calls, which make up most of a run's page.

    Unfinished runs are replayed by these names, so they must not change.
    """

    def __init__(self, agent: str) -> None:
        super().__init__(agent)
        self.agent = agent

    def invocation_name(self, operation_id: DurableOperationId, *, label: str | None) -> Any:
        usual = super().invocation_name(operation_id, label=label)
        if isinstance(operation_id, ModelRequestId):
            return replace(usual, operation_name=f"{self.agent}.model")
        if isinstance(operation_id, ToolsetCallToolId):
            return replace(usual, operation_name=f"{self.agent}.tool.{label}")
        return usual


class _PassThroughTransport:
    """Passes parameters through unchanged.

    With the default transport, the workflow would build and close a dynamic toolset for its steps.
    """

    def dump(self, params: Any) -> Any:
        return params

    def load(self, payload: Any, *, runtime: object) -> Any:
        return payload


class _Transports(durable_exec.ParameterTransports):
    def dynamic_get_tools(self, toolset: Any) -> _PassThroughTransport:
        return _PassThroughTransport()


class Backend(durable_exec.CallableOperationBackend[Options]):
    """Runs pydantic-ai's operations as steps, with the step options for the model or for each tool."""

    parameter_transports = _Transports()

    def __init__(self, agent: str, model: Options, tool: Options) -> None:
        def for_tool(operation_id: DurableOperationId, called: Any, name: str) -> Options | Literal[False]:
            own = ((called and called.tool_def.metadata) or {}).get(METADATA_KEY, {})
            return {**tool, **step_options(own, f'The "{METADATA_KEY}" metadata of the tool {name}')}

        config = durable_exec.RoleBasedOperationConfig(
            model=model, tool=tool, event={}, capability={}, resolve_tool=for_tool
        )
        super().__init__(namer=_StepNamer(agent), config=config)

    def bind(self, operation: Any) -> Any:
        if isinstance(operation.operation_id, ToolsetCallToolId):
            operation = replace(operation, handler=usage.recording(_discarding_writes(operation.handler)))
        elif isinstance(operation.operation_id, ModelRequestId):
            operation = replace(operation, handler=streaming.replacing(operation.handler))
        return super().bind(operation)

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: Options,
    ) -> object:
        return await run_step(name, body, config, is_request=isinstance(operation_id, ModelRequestId))

    def execution_attempt(self) -> int:
        return current_step().attempt
