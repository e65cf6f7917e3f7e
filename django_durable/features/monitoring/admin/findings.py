"""What is wrong, the gravest first, each with what to do about it."""

import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from django.contrib.admin import AdminSite
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_durable.features.monitoring.admin import words
from django_durable.runs.run_model import OVERDUE

Stats = dict[str, Any]
_MOST_UNSERVED = 5


class Finding(NamedTuple):
    # "bad" or "warning".
    tone: str
    what: str
    remedy: str
    command: str = ""
    link: str = ""
    url: str = ""


def find(stats: Stats, site: AdminSite) -> list[Finding]:
    has_worker = not all(each["stopping"] for each in stats["workers"])
    work = [*_unserved(stats, site), *_behind(stats)] if has_worker else [_no_worker(stats, site)]
    found = [*work, *_late_workers(stats), *_failures(stats), *_replaced(stats, site), *_stranded(stats, site)]
    found += _unread(stats, site)
    return sorted(found, key=lambda each: each.tone != "bad")


def _no_worker(stats: Stats, site: AdminSite) -> Finding:
    what, due = _("No worker is running."), stats["due"]
    remedy = _("Nothing starts or wakes until one is. Start it with")
    if not due:
        return Finding("bad" if stats["oldest_due_seconds"] else "warning", what, remedy, "manage.py durable_worker")
    waiting = ngettext("%(count)s run is due, for %(age)s.", "%(count)s runs are due, the oldest for %(age)s.", due) % {
        "count": words.figure(stats, "due"),
        "age": words.length(stats["oldest_due_seconds"]),
    }
    url = words.runs_url(site, due="now")
    return Finding("bad", f"{what} {waiting}", remedy, "manage.py durable_worker", _("Show runs"), url)


def _unserved(stats: Stats, site: AdminSite) -> Iterator[Finding]:
    longest = sorted(stats["unserved"], key=lambda each: -each["oldest_due_seconds"])
    for each in longest[:_MOST_UNSERVED]:
        facts = {**each, "count": words.number(each["due"], each["exact"])}
        what = ngettext(
            "No worker can take %(count)s due run of “%(workflow)s”.",
            "No worker can take %(count)s due runs of “%(workflow)s”.",
            each["due"],
        )
        if each["lacks"] == "queue":
            remedy = _("None serves the queue “%(queue)s”. Start one with")
        else:
            remedy = _("None that serves “%(queue)s” has the code of version %(version)s. Deploy it, and restart them.")
        command = f"manage.py durable_worker --queue {shlex.quote(each['queue'])}" if each["lacks"] == "queue" else ""
        url = words.runs_url(site, due="now", queue=each["queue"], workflow=each["workflow"])
        yield Finding("bad", what % facts, remedy % facts, command, _("Show runs"), url)
    if rest := longest[_MOST_UNSERVED:]:
        count = words.number(sum(each["due"] for each in rest), all(each["exact"] for each in rest))
        what = _("Other due runs that no worker can take: %(count)s.") % {"count": count}
        yield Finding("bad", what, _("List them with"), "manage.py durable stats")


def _behind(stats: Stats) -> Iterator[Finding]:
    patience = OVERDUE.total_seconds()
    for queue in stats["queues"]:
        explained = [each["oldest_due_seconds"] for each in stats["unserved"] if each["queue"] == queue["name"]]
        if (age := queue["oldest_due_seconds"] or 0) > max([patience, *explained]):
            what = _("The queue “%(name)s” is %(age)s behind.") % {**queue, "age": words.length(age)}
            remedy = _("Look for a step that hangs. If there is none, add workers or raise their concurrency.")
            yield Finding("warning", what, remedy, link=_("Show workers"), url="#workers")
    ages = [each["oldest_due_seconds"] or 0 for each in stats["queues"]]
    if (age := stats["oldest_due_seconds"] or 0) > max([patience, *ages]):
        what = _("A signal has waited %(age)s for a worker.") % {"age": words.length(age)}
        yield Finding("warning", what, _("Look for an open transaction that holds its run."))


def _late_workers(stats: Stats) -> Iterator[Finding]:
    if count := sum(each["late"] for each in stats["workers"]):
        what = ngettext("%(count)s worker has gone silent.", "%(count)s workers have gone silent.", count)
        remedy = _("It may have died or frozen. Any other worker takes over its runs.")
        yield Finding("warning", what % {"count": count}, remedy, link=_("Show workers"), url="#workers")


def _failures(stats: Stats) -> Iterator[Finding]:
    for name, count in (("open_failures", stats["open_failures"]), ("runs.blocked", stats["runs"]["blocked"])):
        if not count:
            continue
        if name == "open_failures":
            what = ngettext("%(count)s run has failed.", "%(count)s runs have failed.", count)
            remedy = _("Fix the cause and retry, or dismiss what needs nothing more.")
        else:
            what = ngettext("%(count)s run is blocked.", "%(count)s runs are blocked.", count)
            remedy = _("Nothing is lost. Fix what the error says, and retry.")
        what %= {"count": words.figure(stats, name)}
        yield Finding("bad", what, remedy, link=_("Show causes"), url="#failures")


def _replaced(stats: Stats, site: AdminSite) -> Iterator[Finding]:
    if count := stats["replaced_waits"]:
        what = ngettext(
            "%(count)s wait has lost its token to another run.",
            "%(count)s waits have lost their tokens to other runs.",
            count,
        ) % {"count": words.figure(stats, "replaced_waits")}
        remedy = _("Give each run its own token. A retry makes a run wait again.")
        yield Finding("warning", what, remedy, link=_("Show runs"), url=words.runs_url(site, attention="needed"))


def _stranded(stats: Stats, site: AdminSite) -> Iterator[Finding]:
    if count := stats["stranded_waits"]:
        what = ngettext("%(count)s wait may never end.", "%(count)s waits may never end.", count)
        remedy = _("A webhook was revoked, or a cluster is not taking steps. Each run says which.")
        url = words.runs_url(site, attention="needed")
        yield Finding("warning", what % {"count": words.number(count)}, remedy, link=_("Show runs"), url=url)


def _unread(stats: Stats, site: AdminSite) -> Iterator[Finding]:
    if count := stats["left_signals_unread"]:
        what = ngettext("%(count)s run ended with a signal unread.", "%(count)s runs ended with signals unread.", count)
        what %= {"count": words.figure(stats, "left_signals_unread")}
        remedy = _("Restart or retry the run, or delete the buffered signal.")
        yield Finding("warning", what, remedy, link=_("Show runs"), url=words.runs_url(site, attention="needed"))
