"""Sends a model's text to the run's stream, from inside the step that makes the request."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from pydantic_ai import RunContext
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    RetryFeedbackPart,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from django_durable import current_step

E = TypeVar("E")

# True in a model request's own step. An agent that a tool runs does not write to the stream.
is_request: ContextVar[bool] = ContextVar("django_durable.model_request", default=False)


@dataclass
class Answer:
    """The answer that an agent's run is asking the model for.

    Every request for one answer streams under the same key. So the text of a response that a validator refused, or
    that a fallback model replaced, is withdrawn.
    """

    key: str | None = None

    def before_request(self, ctx: RunContext[Any], messages: list[ModelMessage]) -> None:
        """Begin a new answer, unless this request only asks the model to try again."""
        parts = messages[-1].parts if messages else ()
        is_retry = any(isinstance(each, RetryFeedbackPart) for each in parts)
        if not (is_retry and self.key):
            self.key = sha256(f"{ctx.run_id} {ctx.run_step}".encode()).hexdigest()


answer: ContextVar[Answer | None] = ContextVar("django_durable.agent_answer", default=None)


async def withdraw_answer() -> None:
    """Withdraw the text of the present answer. The running step emits in its place."""
    current = answer.get()
    if current and current.key:
        await sync_to_async(current_step().replace_stream)(current.key)


def replacing(request: Callable[[Any], Awaitable[Any]]) -> Callable[[Any], Awaitable[Any]]:
    """Wrap the handler of a model request, so that its text replaces that of earlier requests for the same answer."""

    async def call(parameters: Any) -> Any:
        is_continuation = bool(parameters.messages) and isinstance(parameters.messages[-1], ModelResponse)
        if not is_continuation:
            await withdraw_answer()
        return await request(parameters)

    return call


class Emitting(WrapperModel):
    """Streams a request that the agent did not ask to have streamed."""

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        if not _can_stream(self.wrapped):
            response = await self.wrapped.request(messages, model_settings, model_request_parameters)
            _emit(response.text)
            return response
        async with self.wrapped.request_stream(messages, model_settings, model_request_parameters) as stream:
            async for _ in emitting(stream):
                pass
        return stream.get()


async def emitting(events: AsyncIterable[E]) -> AsyncIterator[E]:
    """Yield the events unchanged, and emit the text in them to the run's stream."""
    async for event in events:
        match event:
            case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                _emit(text)
        yield event


def _emit(text: str | None) -> None:
    if text:
        current_step().emit(text)


def _can_stream(model: Model) -> bool:
    """Return whether the model can stream a request without behaving differently."""
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    # When streamed, a FallbackModel would not fall back from an answer that breaks off or that its handlers refuse.
    if isinstance(model, FallbackModel):
        return False
    if isinstance(model, WrapperModel):
        # Streaming would go around a wrapper that only changes request().
        kind = type(model)
        is_bypassed = kind.request is not WrapperModel.request and kind.request_stream is WrapperModel.request_stream
        return not is_bypassed and _can_stream(model.wrapped)
    return type(model).request_stream is not Model.request_stream
