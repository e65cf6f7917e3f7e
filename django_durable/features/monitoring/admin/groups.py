"""Puts a group of failures into words, for the Overview and for the group's own page."""

from typing import Any
from urllib.parse import urlencode

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_durable import tenancy
from django_durable.features.monitoring.admin import formatting
from django_durable.features.monitoring.failure_groups import GroupKey

_LISTED_TENANTS = 5


def display(group: dict[str, Any], variant_count: int) -> dict[str, Any]:
    """Add display text to a failure group of `stats()`, and keep its `variant_count` most frequent variants."""
    variants = group["variants"][:variant_count]
    unlisted = group["read"] - sum(each["count"] for each in variants)
    return {
        **group,
        "figure": formatting.number(group["count"], group["exact"]),
        "variants": [
            {"error": formatting.error(each["error"]), "count": formatting.number(each["count"])} for each in variants
        ],
        "notes": [each for each in (_unlisted(unlisted), _unread(group), _undone(group), _tenants(group)) if each],
        "may_be_retried": group["undone"] < group["read"],
        "age": formatting.duration(group["last_failed_seconds"]),
        "query": urlencode({name: group[name] for name in GroupKey._fields}),
    }


def _unlisted(count: int) -> str:
    text = ngettext("%(count)s more has another message.", "%(count)s more have other messages.", count)
    return text % {"count": formatting.number(count)} if count else ""


def _unread(group: dict[str, Any]) -> str:
    if group["read"] == group["count"]:
        return ""
    return _("These details are of the newest %(count)s.") % {"count": formatting.number(group["read"])}


def _undone(group: dict[str, Any]) -> str:
    count = group["undone"]
    text = ngettext(
        "%(count)s cannot be retried, since its undo steps have run. Rewind or dismiss it.",
        "%(count)s cannot be retried, since their undo steps have run. Rewind or dismiss them.",
        count,
    )
    return text % {"count": formatting.number(count)} if count else ""


def _tenants(group: dict[str, Any]) -> str:
    """Say which tenants have the most of the group's runs, if the reader sees several."""
    if not (group["tenants"] and tenancy.sees_several()):
        return ""
    names = [f"{name} ({formatting.number(count)})" for name, count in group["tenants"].items()]
    if len(names) > _LISTED_TENANTS:
        names[_LISTED_TENANTS:] = [_("and %(count)s more") % {"count": formatting.number(len(names) - _LISTED_TENANTS)}]
    return _("Tenants: %(names)s.") % {"names": ", ".join(names)}
