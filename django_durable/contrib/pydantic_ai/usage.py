"""Records what a tool adds to the agent's usage, as by running another agent, so that a replay adds it too."""

import copy
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from pydantic_ai.durable_exec._toolset import record_child_workflow_usage

Handler = Callable[[Any], Awaitable[Any]]


def recording(call_tool: Handler) -> Handler:
    """Wrap a tool handler so that the tool's usage is stored with its step's result.

    The tool gets a copy of the usage. pydantic-ai reads the difference from the result, and adds it to the agent's own.
    """

    async def call(parameters: Any) -> Any:
        run = copy.copy(parameters.ctx)
        run.usage = copy.deepcopy(run.usage)
        return await record_child_workflow_usage(run, call_tool(replace(parameters, ctx=run)))

    return call
