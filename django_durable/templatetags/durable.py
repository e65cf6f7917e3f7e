"""The template tags that `{% load durable %}` provides."""

import re
from typing import Any

from django import template
from django.utils.html import conditional_escape, format_html
from django.utils.safestring import mark_safe

from django_durable.errors import ConfigError
from django_durable.runs.run_model import Run

register = template.Library()


@register.inclusion_tag("django_durable/live.html", takes_context=True)
def durable_live(context: template.Context, run: Run) -> dict[str, Any]:
    """Render a run's status, progress and streamed text, which update live in the browser."""
    if not isinstance(run, Run):
        raise ConfigError(f"{{% durable_live %}} needs a run, not {run!r}. Pass what start() or get_run() returned.")
    return {"run": run, "progress": run.progress, "statuses": Run.Status.choices, "nonce": context.get("csp_nonce")}


@register.simple_tag(takes_context=True)
def durable_nonce(context: template.Context) -> str:
    """Render the attribute with Django's CSP nonce, for a script or a style sheet. Empty if the page has none."""
    nonce = context.get("csp_nonce")
    return "" if nonce is None else format_html(' nonce="{}"', nonce)


@register.simple_tag(takes_context=True)
def durable_media(context: template.Context, media: Any) -> str:
    """Render the scripts and style sheets of a form or an admin page, each with Django's CSP nonce."""
    nonce = durable_nonce(context)
    return mark_safe(re.sub("<(script|link)", lambda tag: tag[0] + nonce, conditional_escape(media)))
