"""Schedules in words and as JSON, for the admin and the command line."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_durable import instants
from django_durable.features.schedules.models import Schedule
from django_durable.presentation.documents import timestamp
from django_durable.presentation.formatting import UNITS
from django_durable.runs.run_model import Run


def interval(every: timedelta) -> str:
    """Format an interval without rounding, so that a form which shows it reads back the same value."""
    seconds, microseconds = divmod(instants.span(every), instants.SECOND)
    parts = {}
    for unit, size in UNITS.items():
        parts[unit], seconds = divmod(seconds, size)
    return " ".join(f"{count:g}{unit}" for unit, count in {**parts, "ms": microseconds / 1000}.items() if count)


def timing(schedule: Schedule) -> str:
    """Describe when a schedule fires: its interval, or its cron expression and time zone."""
    if schedule.every:
        return _("every %(length)s") % {"length": interval(schedule.every)}
    return f"{schedule.cron} {schedule.timezone}".strip()


def problem_note(schedule: Schedule) -> str:
    """Describe the schedule's latest error or its skipped occurrences, or return ""."""
    if schedule.error:
        return _("The latest occurrence did not start: %(error)s") % {"error": schedule.error}
    words = ngettext(
        "%(count)d occurrence was skipped while the last run went on.",
        "%(count)d occurrences were skipped while the last run went on.",
        schedule.skipped,
    )
    return words % {"count": schedule.skipped} if schedule.skipped else ""


def last_runs(schedules: Sequence[Schedule]) -> dict[str | None, Run]:
    """Return the schedules' last runs by run id. A run that has been pruned is missing."""
    found = Run.objects.filter(pk__in=[each.last_run_id for each in schedules]).only("status", "created_at")
    return {run.pk: run for run in found}


def document(schedule: Schedule) -> dict[str, Any]:
    """Return a schedule as JSON."""
    return {
        "id": schedule.name,
        "in_code": schedule.in_code,
        "workflow": schedule.workflow,
        "cron": schedule.cron or None,
        "every": schedule.every and interval(schedule.every),
        "timezone": schedule.timezone or None,
        "overlap": schedule.overlap,
        "paused": schedule.paused,
        "next_at": timestamp(schedule.next_at),
        "last_run": schedule.last_run_id,
        "skipped": schedule.skipped,
        "error": schedule.error or None,
    }
