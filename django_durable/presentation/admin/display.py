"""Values, times and statuses as the admin shows them."""

import json
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.contrib.admin import AdminSite
from django.db.models import Expression, TextField
from django.db.models.functions import Cast, Substr
from django.utils import formats, timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from django_durable import db
from django_durable.errors import printable
from django_durable.payloads import stored
from django_durable.presentation import formatting
from django_durable.presentation.admin.base import admin_url, in_address
from django_durable.presentation.situations import has_lost_its_worker, situations
from django_durable.runs.run_model import Run

_PREVIEW = 10_000


def moment(value: datetime, form: str = "DATETIME_FORMAT") -> str:
    return formats.date_format(timezone.localtime(value) if timezone.is_aware(value) else value, form)


def when(value: datetime | None, now: int) -> str:
    return "" if value is None else f"{moment(value)} ({formatting.relative(value, now)})"


def badge(status: str, label: object) -> SafeString:
    return format_html('<span class="durable-status durable-{}">{}</span>', status, label)


def run_link(site: AdminSite, run_id: str | None) -> str:
    return format_html('<a href="{}">{}</a>', admin_url(site, Run, "change", run_id), run_id) if run_id else ""


def start_of(column: str) -> Expression:
    """For lists: a hundred values of 2 MiB each are not fetched to show a line of each."""
    return Substr(Cast(column, TextField()), 1, _PREVIEW)


def preview(text: str | None, indent: int | None = None) -> str:
    """What `start_of` fetched, made readable."""
    text = stored.json_of(text or "null")
    if text == "null":
        return ""
    if len(text) < _PREVIEW:
        with suppress(ValueError):
            return printable(json.dumps(json.loads(text), indent=indent, ensure_ascii=False))
    return f"{text} […]"


def describe(runs: list[Any]) -> None:
    """Give each run a `badge`, a `situation`, and its id as an `address` has it."""
    now = db.now()
    sentences = situations(runs, now, when)
    for run in runs:
        run.situation = sentences[run.pk]
        run.address = in_address(run.pk)
        is_lost = has_lost_its_worker(run, now)
        run.badge = badge("lost", _("Worker lost")) if is_lost else badge(run.status, run.get_status_display())
