"""The template tags that `{% load durable %}` provides."""

from typing import Any

from django import template

from django_durable.errors import ConfigError
from django_durable.runs.run_model import Run

register = template.Library()


@register.inclusion_tag("django_durable/live.html", takes_context=True)
def durable_live(context: template.Context, run: Run) -> dict[str, Any]:
    """Render a run's status, progress and streamed text, which update live in the browser."""
    if not isinstance(run, Run):
        raise ConfigError(f"{{% durable_live %}} needs a run, not {run!r}. Pass what start() or get_run() returned.")
    return {"run": run, "progress": run.progress, "statuses": Run.Status.choices, "nonce": context.get("csp_nonce")}
