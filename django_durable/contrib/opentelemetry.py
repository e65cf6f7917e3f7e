"""OpenTelemetry spans for passes and attempts. It needs the `opentelemetry` extra."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from opentelemetry import context, trace

from django_durable import RetryAfter
from django_durable.middleware import Middleware, Step
from django_durable.models import Run

__all__ = ["TracingMiddleware"]


class TracingMiddleware(Middleware):
    """Records a span for each pass and for each attempt of a step.

    Each pass is a trace of its own, since a run can last for months. The spans link to the span that started the run.
    """

    wraps_checks = False
    uses_only_context_variables = True

    def __init__(self) -> None:
        self.tracer = trace.get_tracer("django_durable")

    def capture(self) -> str | None:
        """Return the current span as a W3C `traceparent`, or None if there is no span."""
        # Baggage is not captured, since whoever sent the request controls its size and content.
        span = trace.get_current_span().get_span_context()
        return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}" if span.is_valid else None

    def around_pass(self, run: Run, captured: Any) -> AbstractContextManager[object]:
        attributes = {"durable.run_id": run.id, "durable.workflow": run.workflow}
        root = context.Context()
        return _use_span(
            self.tracer.start_span(run.workflow, root, trace.SpanKind.CONSUMER, attributes, _links(captured))
        )

    def around_step(self, step: Step, captured: Any) -> AbstractContextManager[object]:
        attributes: dict[str, str | int] = {
            "durable.run_id": step.run_id,
            "durable.workflow": step.workflow,
            "durable.attempt": step.attempt,
        }
        return _use_span(self.tracer.start_span(step.name, attributes=attributes, links=_links(captured)))


@contextmanager
def _use_span(span: trace.Span) -> Iterator[None]:
    """Make the span current for the block, record any failure on it, and end it.

    This is cheaper than `start_as_current_span`, which also would not count a step's sys.exit() as a failure.
    """
    token = context.attach(trace.set_span_in_context(span))
    try:
        yield
    except RetryAfter:
        raise
    except (Exception, SystemExit) as error:
        span.set_status(trace.StatusCode.ERROR, type(error).__name__)
        span.set_attribute("error.type", _name_of(type(error)))
        span.record_exception(error)
        raise
    finally:
        context.detach(token)
        span.end()


def _name_of(kind: type) -> str:
    """Return a class's name as OpenTelemetry's conventions give it."""
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def _links(traceparent: str | None) -> list[trace.Link]:
    """Return a link to the span that `capture` recorded, if there was one."""
    if not traceparent:
        return []
    _, trace_id, span_id, flags = (int(part, 16) for part in traceparent.split("-"))
    return [trace.Link(trace.SpanContext(trace_id, span_id, is_remote=True, trace_flags=trace.TraceFlags(flags)))]
