"""The figures of `stats()`, as people read them."""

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
    """One that is not exact is the least that it can be."""
    return f"{formatting.number(count)}{'' if exact else '+'}"


def estimated(count: int, exact: bool) -> str:
    if exact or count <= bounds.COUNTED:
        return number(count, exact)
    return _("about %(count)s") % {"count": number(count)}


def figure(stats: dict[str, Any], name: str) -> str:
    """A count of `stats()`, by its name in "approximate", such as "due" or "runs.blocked"."""
    group, _dot, key = name.partition(".")
    return estimated(stats[group][key] if key else stats[name], name not in stats["approximate"])


def length(seconds: float | None) -> str:
    return "" if seconds is None else formatting.length_of(max(round(seconds), 1) * instants.SECOND)


def error(line: str) -> str:
    """The step is named beside it."""
    return line[wrapping.end() :] if (wrapping := _STEP_ERROR.match(line)) else line


def runs_url(site: AdminSite, **filters: str) -> str:
    return f"{admin_url(site, Run, 'changelist')}?{urlencode(filters)}"
