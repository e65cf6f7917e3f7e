"""Builds the template context of a run's page."""

import linecache
from typing import Any
from urllib.parse import urlencode

from django.contrib.admin import AdminSite
from django.db.models import Q
from django.db.models.lookups import StartsWith
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext as _

from django_durable import db, redaction, tenancy
from django_durable.admin import buttons, children, values
from django_durable.admin.timeline import set_aside, timeline
from django_durable.db import columns
from django_durable.db.fields import raw_text
from django_durable.definition import registry
from django_durable.errors import first_line
from django_durable.features.approvals import inbox
from django_durable.features.approvals.models import Approval
from django_durable.features.approvals.wording import tally, verdict
from django_durable.features.progress import listing as saved_progress
from django_durable.features.repairs.admin.run_actions import plan_forced_retry
from django_durable.features.repairs.models import SetAsideEnding
from django_durable.features.streams import admin as stream_admin
from django_durable.features.webhooks import admin as webhook_admin
from django_durable.features.webhooks.models import Webhook
from django_durable.presentation import waits
from django_durable.presentation.admin import display
from django_durable.presentation.admin.base import admin_url
from django_durable.runs import labels, subjects
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import Run
from django_durable.runs.subjects import SubjectKey
from django_durable.signals.models import SignalWaiter

# The page shows at most this many each of a run's children, events, approvals and webhooks.
_MAX_ITEMS = 50


def context(request: HttpRequest, site: AdminSite, run: Run) -> dict[str, Any]:
    """Return the context for the template `run.html`."""
    now = db.now()
    sole = buttons.sole_open(run)
    current_children, children_set_aside = _children(run)
    display.describe([run, *current_children, *children_set_aside])
    approvals = list(Approval.objects.filter(run=run.pk).defer("details", "data").order_by("-created_at")[:_MAX_ITEMS])
    events = run.events.defer("value").annotate(text=display.value_prefix("value"))
    children_url = f"{admin_url(site, Run, 'changelist')}?{urlencode({'parent': run.pk})}"
    retry = plan_forced_retry(run) if run.status in ("failed", "blocked") else None
    doubt = retry.doubt if retry and not run.expired else ""
    return {
        "title": _("Run %(id)s") % {"id": run.pk},
        "run": run,
        "run_buttons": buttons.for_run(request, run, sole, now, doubts_retry=bool(doubt or (retry and retry.refusal))),
        "doubt": doubt,
        "why_blocked": _why_blocked(run) if run.status == "blocked" else "",
        "next_try": display.when(run.due_at, now) if run.status == "blocked" else "",
        "progress": _latest_map(run),
        "saved_progress": [
            (each.name, values.shown(site, run.pk, each.text, "progress", each.pk), display.when(each.saved_at, now))
            for each in saved_progress.latest(run).defer("value").annotate(text=display.value_prefix("value"))
        ],
        "facts": _facts(site, run, now),
        "values": _input_and_result(site, run),
        "timeline": timeline(request, site, run, now, with_buttons=sole is None),
        "set_aside": set_aside(request, site, run),
        "endings": _endings_set_aside(site, run, now),
        "stream": stream_admin.tail(run),
        "events": [(each.key, values.shown(site, run.pk, each.text, "event", each.pk)) for each in events[:_MAX_ITEMS]],
        "approvals": _approvals(request, site, approvals, now),
        "hooks": [webhook_admin.describe(request, site, each, now) for each in _webhooks(run)],
        "entries": list(run.audit_entries.reverse()[:_MAX_ITEMS]),
        "children": current_children[:_MAX_ITEMS],
        "all_children": current_children[_MAX_ITEMS:] and children_url,
        "children_set_aside": children_set_aside[:_MAX_ITEMS],
        "all_children_set_aside": children_set_aside[_MAX_ITEMS:] and children_url,
    }


def _children(run: Run) -> tuple[list[Run], list[Run]]:
    """Return the first of the run's current children, and of those that are set aside. Each has one more than fits."""
    is_set_aside = children.are_set_aside(run.pk)
    rows = Run.objects.filter(parent=run.pk).without_values().order_by(*children.ordering(is_set_aside))
    earlier = rows.filter(is_set_aside) if run.rewind_state else rows.none()
    return list(rows.exclude(is_set_aside)[: _MAX_ITEMS + 1]), list(earlier[: _MAX_ITEMS + 1])


def _latest_map(run: Run) -> dict[str, Any] | None:
    """Return the progress of the run's latest map, with the numbers of its children that have not succeeded."""
    maps = Checkpoint.objects.filter(run=run.pk, kind="map", detail__isnull=False).order_by("-position")
    progress = maps.values_list("detail", flat=True).first()
    if not isinstance(progress, dict):
        return None
    return {**progress, "unsuccessful": children.unsuccessful_by_map(run).get(progress["prefix"])}


def _why_blocked(run: Run) -> str:
    """Return what a blocked run's error says after its first line, with the code of each unsafe call that it names."""
    workflow = registry.workflows.get((run.workflow, run.version))
    findings = [each for each in workflow.code.findings if str(each) in run.error] if workflow else []
    lines = [f"{each.line}: {linecache.getline(each.file, each.line).strip()}" for each in findings]
    rest = str(run.error).strip().partition("\n")[2].strip("\n")
    return redaction.without_settings("\n".join(filter(None, [rest, *lines])))


def _input_and_result(site: AdminSite, run: Run) -> list[tuple[str, dict[str, Any]]]:
    """Return the label and the preview of the run's input, if it has one, and of a completed run's result."""
    previews = Run.objects.filter(pk=run.pk).values_list(display.value_prefix("input"), display.value_prefix("result"))
    given, result = previews.first() or (None, None)
    shown = [(_("Input"), values.shown(site, run.pk, given, "input"))] if display.preview(given) else []
    shown += [(_("Result"), values.shown(site, run.pk, result, "result"))] if run.status == "completed" else []
    return shown


def _endings_set_aside(site: AdminSite, run: Run, now: int) -> list[dict[str, Any]]:
    """Return how the run had ended before each of its latest rewinds."""
    if run.rewind_state is None:
        return []
    endings = SetAsideEnding.objects.filter(run=run.pk).defer("result").annotate(text=display.value_prefix("result"))
    return [
        {
            "badge": display.badge(each.status, each.get_status_display()),
            "when": display.when(each.ended_at, now),
            "result": values.shown(site, run.pk, each.text, "ending", each.pk) if each.status == "completed" else None,
            "summary": first_line(each.error),
            "error": each.error,
        }
        for each in endings.order_by("-pk")[:_MAX_ITEMS]
    ]


def _is_encrypted(run: Run) -> bool:
    """Return whether the run's input, its result or its error is stored encrypted."""
    texts = [raw_text(name) for name in ("input", "result", "error")]
    conditions = [StartsWith(each, columns.ENCRYPTED) for each in texts]
    return Run.objects.filter(Q(*conditions, _connector=Q.OR), pk=run.pk).exists()


def _webhooks(run: Run) -> list[Webhook]:
    """Return the newest webhooks that concern the run.

    Those are its own, those minted from its page, and those for a token that it waits on or has lost to another run.
    """
    held_tokens = SignalWaiter.objects.filter(run=run.pk).values("token")
    lost_tokens = [
        token
        for wait in Checkpoint.objects.filter(run=run.pk).replaced()[:_MAX_ITEMS]
        for token in waits.ordinary_tokens(wait)
    ]
    # Two queries, since PostgreSQL would read every webhook to answer an OR that contains a subquery.
    conditions = [
        Q(signal_token__in=held_tokens),
        Q(run=run.pk) | Q(minted_from=run.pk) | Q(signal_token__in=lost_tokens),
    ]
    found = {
        each.pk: each for q in conditions for each in Webhook.objects.with_run().filter(q).order_by("-pk")[:_MAX_ITEMS]
    }
    return [found[pk] for pk in sorted(found, reverse=True)[:_MAX_ITEMS]]


def _facts(site: AdminSite, run: Run, now: int) -> list[tuple[str, str]]:
    """Return the labels and values of the run's details, leaving out the empty ones."""
    about = {"name": run.workflow, "version": run.version}
    facts = [
        (_("Workflow"), _("%(name)s, version %(version)d") % about),
        (_("Tenant"), run.tenant),
        (_("Labels"), _labels(site, run)),
        (_("Queue"), run.queue),
        (_("Priority"), str(run.priority)),
        (_("Subject"), _subjects(site, run)),
        (_("Parent"), display.run_link(site, run.parent_id)),
        (_("Started"), display.when(run.created_at, now)),
        (_("Deadline"), display.when(run.deadline_at, now)),
        (_("Ended"), display.when(run.ended_at, now)),
        (_("Attention"), _("Dismissed") if run.acknowledged == Run.DISMISSED else ""),
        (_("Values"), _("Stored encrypted") if _is_encrypted(run) else ""),
    ]
    return [(label, value) for label, value in facts if value]


def _labels(site: AdminSite, run: Run) -> str:
    """Return the run's labels, each as a link to the runs that have it."""
    texts = [f"{key}={labels.search_text(value)}" for key, value in run.labels.items()]
    links = [(admin_url(site, Run, "changelist"), urlencode({"q": text}), text) for text in texts]
    return format_html_join(", ", '<a href="{}?{}">{}</a>', links)


def _subjects(site: AdminSite, run: Run) -> str:
    return format_html_join(", ", "{}", ([_subject(site, run, key)] for key in run.subject_keys()))


def _subject(site: AdminSite, run: Run, key: SubjectKey) -> str:
    """Return a subject as a link to its admin page, or as text if it has no page or was deleted."""
    words = {"type": key.subject_type, "id": key.subject_id}
    # The site's pages would show the current tenant's object with that key, which may be another.
    if run.tenant not in (None, tenancy.active()):
        return "{type} {id}".format(**words)
    subject = subjects.load(key)
    if subject is None:
        return _("%(type)s %(id)s (deleted)") % words
    if not site.is_registered(type(subject)):
        return str(subject)
    return format_html('<a href="{}">{}</a>', admin_url(site, type(subject), "change", subject.pk), subject)


def _approvals(request: HttpRequest, site: AdminSite, approvals: list[Approval], now: int) -> list[dict[str, Any]]:
    """Return a row for each approval. A row has a link only if the user may view that approval."""
    if not approvals:
        return []
    permitted = site.get_model_admin(Approval).get_queryset(request).filter(run=approvals[0].run_id)
    viewable = set(permitted.values_list("pk", flat=True))
    return [
        {
            "title": each.title,
            "url": each.pk in viewable and admin_url(site, Approval, "change", each.pk),
            "badge": inbox.approval_badge(each, now),
            "note": verdict(each) or tally(each),
        }
        for each in approvals
    ]
