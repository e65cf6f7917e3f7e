"""The same project with the tracing middleware, and OpenTelemetry's SDK recording every span for no exporter."""

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from benchmarks.project.settings import DATABASES, DEFAULT_AUTO_FIELD, INSTALLED_APPS, SECRET_KEY

__all__ = ["DATABASES", "DEFAULT_AUTO_FIELD", "INSTALLED_APPS", "SECRET_KEY"]

DURABLE = {"MIDDLEWARE": ["django_durable.contrib.opentelemetry.TracingMiddleware"]}

trace.set_tracer_provider(TracerProvider())
