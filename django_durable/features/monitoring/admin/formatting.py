"""Formats the figures of `stats()` for display."""

import re
from typing import Any
from urllib.parse import urlencode

from django.contrib.admin import AdminSite
from django.utils.translation import gettext as _

from django_durable import bounds, instants
from django_durable.presentation import formatting
from django_durable.presentation.admin.base import admin_url
from django_durable.runs.run_model import Run

_STEP_ERROR = re.compile(r'StepError: Step "(.*?)" failed with ')


def number(count: int, exact: bool = True) -> str:
    """Format a count. One that is not exact is a lower bound, and gets a "+"."""
    return f"{formatting.number(count)}{'' if exact else '+'}"


def estimated(count: int, exact: bool) -> str:
    """Format a count like `number`, but as "about ..." if it is large enough to be an estimate."""
    if exact or count <= bounds.COUNTED:
        return number(count, exact)
    return _("about %(count)s") % {"count": number(count)}


def figure(stats: dict[str, Any], name: str) -> str:
    """Format a count of `stats()`, given its name as "approximate" lists it, such as "due" or "runs.blocked"."""
    group, _dot, key = name.partition(".")
    return estimated(stats[group][key] if key else stats[name], name not in stats["approximate"])


def duration(seconds: float | None) -> str:
    """Format a number of seconds as a duration of at least one second, or return "" for None."""
    return "" if seconds is None else formatting.format_duration(max(round(seconds), 1) * instants.SECOND)


def error(line: str) -> str:
    """Strip StepError's prefix from an error, since the page names the step beside it."""
    prefix = _STEP_ERROR.match(line)
    return line[prefix.end() :] if prefix else line


def runs_url(site: AdminSite, **filters: str) -> str:
    """Return the URL of the admin's list of runs, with these filters."""
    return f"{admin_url(site, Run, 'changelist')}?{urlencode(filters)}"
