"""Sends a model's text to the run's stream, from inside the step that makes the request."""

from collections.abc import AsyncIterable, AsyncIterator
from contextvars import ContextVar
from typing import TypeVar

from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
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
