"""Builds the Overview's template context from `stats()`."""

from typing import Any

from django.contrib.admin import AdminSite
from django.utils.translation import gettext as _

from django_durable import bounds, db, instants, tenancy, tenant_names
from django_durable.features.monitoring import api
from django_durable.features.monitoring.admin import chart, findings, formatting, groups
from django_durable.features.pauses import wording as pause_wording
from django_durable.features.pauses.models import Pause
from django_durable.presentation.admin import display
from django_durable.presentation.admin.base import admin_url
from django_durable.runs.run_model import OVERDUE, Run

# How many variants of each group are listed. The group's own page has more.
_LISTED_VARIANTS = 5


def context(site: AdminSite, *, exact: bool) -> dict[str, Any]:
    """Return the context of `overview/index.html`."""
    stats = api.stats(exact=exact)
    now = db.now()
    found = findings.find(stats, site)
    return {
        "title": _("Overview"),
        "as_of": display.format_time(instants.to_datetime(now), "H:i:s"),
        # For out_of_date.js, which sees by this that the page was refreshed.
        "made_at": now,
        "scope": _scope(),
        "findings": found,
        "tone": _tone(found, stats),
        "pauses": [_pause(each, site) for each in stats["pauses"]],
        "tiles": _tiles(stats, site),
        "groups": [_group(each, site) for each in stats["failures"][: bounds.SHOWN_GROUPS]],
        "more_groups": len(stats["failures"][bounds.SHOWN_GROUPS :]),
        "chart": chart.draw(stats["endings"]),
        "workers": [_worker(each, site) for each in stats["workers"]],
        "queues": [_queue(each) for each in stats["queues"]],
        "limits": [_limit(each) for each in stats["limits"]],
        "approximate": stats["approximate"],
    }


def _scope() -> str:
    """Say whose runs the page is about, or return "" if the site has no tenants."""
    if tenancy.get() is None:
        return ""
    visible = tenancy.scope().visible
    if visible is None:
        return _("All tenants")
    names = sorted(each for each in visible if each is not None)
    if len(names) > 1:
        return _("%(count)s tenants") % {"count": formatting.number(len(names))}
    return _("Tenant “%(name)s”") % {"name": names[0]} if names else _("Runs with no tenant")


def _tone(found: list[findings.Finding], stats: dict[str, Any]) -> str:
    """Return the colour of the verdict. A pause is no problem, but the page is not green during one."""
    if found:
        return found[0].tone
    return "warning" if stats["pauses"] else "good"


def _tiles(stats: dict[str, Any], site: AdminSite) -> list[dict[str, Any]]:
    """Return the four headline figures: workers, due runs, running runs and suspended runs."""

    def status_tile(status: str) -> dict[str, str]:
        return {
            "label": str(Run.Status(status).label),
            "figure": formatting.figure(stats, f"runs.{status}"),
            "url": formatting.runs_url(site, status__exact=status),
        }

    workers = [each for each in stats["workers"] if not each["late"]]
    age = formatting.duration(stats["oldest_due_seconds"])
    slots = {"busy": sum(each["busy"] for each in workers), "all": sum(each["concurrency"] for each in workers)}
    return [
        {
            "label": _("Workers"),
            "figure": formatting.number(len(workers)),
            "note": _("%(busy)s of %(all)s slots in use") % slots if workers else _("none is answering"),
            "url": "#workers",
        },
        {
            "label": _("Due now"),
            "figure": formatting.figure(stats, "due"),
            "note": _("the oldest for %(age)s") % {"age": age} if stats["due"] else _("no run waits for a worker"),
            "url": formatting.runs_url(site, due="now"),
        },
        {**status_tile("running"), "note": _("taken by a worker")},
        {**status_tile("suspended"), "note": _("asleep or waiting")},
    ]


def _group(group: dict[str, Any], site: AdminSite) -> dict[str, Any]:
    """Add display text and links to a failure group of `stats()`."""
    return {**groups.display(group, _LISTED_VARIANTS), "run_url": admin_url(site, Run, "change", group["run_id"])}


def _limit(limit: dict[str, Any]) -> dict[str, Any]:
    """Add display text to a busy limit of `stats()`."""
    waiting = formatting.number(limit["waiting"], limit["exact"])
    key = limit["key"] if tenancy.sees_several() else tenant_names.local(limit["key"])
    return {**limit, "key": key, "waiting": waiting}


def _pause(pause: dict[str, Any], site: AdminSite) -> dict[str, Any]:
    """Add display text and a link to a pause of `stats()`."""
    now = db.now()
    since = instants.to_datetime(now - round(pause["paused_seconds"] * instants.SECOND))
    row = Pause(kind=pause["kind"], name=pause["name"], paused_by=pause["by"], reason=pause["reason"], paused_at=since)
    return {
        **pause,
        "text": pause_wording.describe(row, now, display.when),
        "figure": formatting.number(pause["due"], pause["exact"]),
        "url": formatting.runs_url(site, **{row.kind: row.name}),
    }


def _worker(worker: dict[str, Any], site: AdminSite) -> dict[str, Any]:
    """Add display text and links to a worker of `stats()`."""
    running = [{**each, "url": admin_url(site, Run, "change", each["id"])} for each in worker["running"]]
    return {
        **worker,
        "name": f"{worker['host']}:{worker['pid']}",
        "up": formatting.duration(worker["up_seconds"]),
        "last_beat": formatting.duration(worker["last_beat_seconds"]),
        "running": running,
        "unlisted": max(worker["passes"] - len(running), 0),
    }


def _queue(queue: dict[str, Any]) -> dict[str, Any]:
    """Add display text to a queue of `stats()`."""
    return {
        **queue,
        "figure": formatting.estimated(queue["due"], queue["exact"]),
        "age": formatting.duration(queue["oldest_due_seconds"]),
        "is_late": (queue["oldest_due_seconds"] or 0) > OVERDUE.total_seconds(),
    }
