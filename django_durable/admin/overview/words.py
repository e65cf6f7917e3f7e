"""The figures of `stats()`, as people read them."""

from typing import Any
from urllib.parse import urlencode

from django.contrib.admin import AdminSite
from django.utils.translation import gettext as _

from django_durable import instants, limits
from django_durable.admin.base import admin_url
from django_durable.client.failures import STEP_ERROR
from django_durable.describe import wording
from django_durable.models import Run


def number(count: int, exact: bool = True) -> str:
    """One that is not exact is the least that it can be."""
    return f"{wording.number(count)}{'' if exact else '+'}"


def estimated(count: int, exact: bool) -> str:
    if exact or count <= limits.COUNTED:
        return number(count, exact)
    return _("about %(count)s") % {"count": number(count)}


def figure(stats: dict[str, Any], name: str) -> str:
    """A count of `stats()`, by its name in "approximate", such as "due" or "runs.blocked"."""
    group, _dot, key = name.partition(".")
    return estimated(stats[group][key] if key else stats[name], name not in stats["approximate"])


def length(seconds: float | None) -> str:
    return "" if seconds is None else wording.length_of(max(round(seconds), 1) * instants.SECOND)


def error(line: str) -> str:
    """The step is named beside it."""
    return line[wrapping.end() :] if (wrapping := STEP_ERROR.match(line)) else line


def runs_url(site: AdminSite, **filters: str) -> str:
    return f"{admin_url(site, Run, 'changelist')}?{urlencode(filters)}"
