"""A page of a run's checkpoints."""

import json
from typing import Any

from django.contrib.admin import AdminSite
from django.core.paginator import Paginator
from django.db.models import Max

from django_durable import instants
from django_durable.admin import display
from django_durable.describe import wording
from django_durable.errors import first_line, printable
from django_durable.models import Approval, Checkpoint, Run
from django_durable.models.approval import approval_token
from django_durable.models.checkpoint import OPEN
from django_durable.names import CHILD_PREFIX

_PER_PAGE = 100
# Their records are the engine's own, or, for a webhook, its secret URL.
_NO_RESULT = ("webhook", "approval", "withdrawal", "decision", "now")


def timeline(site: AdminSite, run: Run, number: str | None, approvals: list[Approval], now: int) -> dict[str, Any]:
    """The last page by default, since that is where the run is."""
    checkpoints = Checkpoint.objects.filter(run=run.pk)
    paginator = Paginator(range(1, (checkpoints.aggregate(last=Max("position"))["last"] or 0) + 1), _PER_PAGE)
    page = paginator.get_page(number or paginator.num_pages)
    shown = checkpoints.filter(position__range=(page.start_index(), page.end_index()))
    by_token = {approval_token(each.pk): each for each in approvals}
    rows = [_row(site, each, by_token, now) for each in shown.defer("result").annotate(text=display.start_of("result"))]
    return {"rows": rows, "page": page, "numbers": paginator.get_elided_page_range(page.number)}


def _row(site: AdminSite, checkpoint: Any, approvals: dict[str, Approval], now: int) -> dict[str, Any]:
    kind, detail, is_open = checkpoint.kind, checkpoint.detail or {}, checkpoint.status in OPEN
    name = detail.get("title", checkpoint.name)
    until = instants.from_datetime(checkpoint.ended_at) if checkpoint.ended_at else now
    row = {
        "checkpoint": checkpoint,
        "name": "" if name in (kind, "webhook", "approval") else name,
        "badge": display.badge(checkpoint.status, checkpoint.get_status_display()),
        "is_open": is_open,
        "took": wording.length_of(until - instants.from_datetime(checkpoint.created_at)),
        "replaced_by": display.run_link(site, checkpoint.replaced_by),
        "progress": detail if kind == "map" and detail["total"] else None,
    }
    if is_open:
        titles = {token: each.title for token, each in approvals.items()}
        row["note"] = wording.activity(checkpoint, now, display.when, titles)
    else:
        row.update(_outcome(site, checkpoint, approvals, now))
    if checkpoint.error:
        raised = "".join(checkpoint.error["types"][:1]).rpartition(".")[2]
        row["error"] = ": ".join(filter(None, [raised, first_line(checkpoint.error["message"])]))
        row["traceback"] = printable(checkpoint.error["traceback"])
    return row


def _outcome(site: AdminSite, checkpoint: Any, approvals: dict[str, Approval], now: int) -> dict[str, Any]:
    token = checkpoint.token or ""
    if approval := approvals.get(token):
        return {"note": display.decided_by(approval) or display.approval_badge(approval, now)}
    if checkpoint.kind == "child":
        return {"link": display.run_link(site, json.loads(checkpoint.text))}
    if token.startswith(CHILD_PREFIX):
        # The child's report comes first in the record, so its result need not be whole.
        report = json.JSONDecoder().raw_decode(checkpoint.text, 1)[0]
        badge = display.badge(report["status"], Run.Status(report["status"]).label)
        return {"link": display.run_link(site, report["run_id"]), "badge": badge, "note": report["error"]}
    if checkpoint.kind in _NO_RESULT:
        return {}
    return {"brief": display.preview(checkpoint.text), "result": display.preview(checkpoint.text, indent=2)}
