"""What a run is doing, in words, for the admin and the command line."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime

from django.utils.text import get_text_list
from django.utils.translation import gettext as _

from django_durable import instants
from django_durable.errors import first_line
from django_durable.models import Approval, Checkpoint, Run
from django_durable.models.approval import approval_token
from django_durable.models.run import OVERDUE
from django_durable.names import ENGINE_PREFIX

# Puts a moment into words, given the time now.
When = Callable[[datetime, int], str]

_UNITS = (("d", 86_400), ("h", 3_600), ("m", 60), ("s", 1))


def situations(runs: Sequence[Run], now: int, when: When) -> dict[str, str]:
    """A sentence for each run, by its id, in two queries for all."""
    ids = [run.pk for run in runs]
    current = {each.run_id: each for each in Checkpoint.objects.filter(run__in=ids).open().defer("result", "error")}
    approvals = Approval.objects.filter(run__in=ids).values_list("pk", "title")
    titles = {approval_token(pk): title for pk, title in approvals}
    doing = {run_id: activity(each, now, when, titles) for run_id, each in current.items()}
    return {run.pk: _situation(run, doing.get(run.pk), now) for run in runs}


def _situation(run: Run, doing: str | None, now: int) -> str:
    if run.error and run.status != "running":
        return first_line(run.error)
    if run.ended_at:
        return _("Ended %(ago)s") % {"ago": relative(run.ended_at, now)}
    if run.due_at and (late := now - instants.from_datetime(run.due_at)) >= instants.span(OVERDUE):
        text = _("Overdue by %(late)s. Is a worker running that has this workflow and queue?")
        return text % {"late": length_of(late)}
    if run.status == "suspended" and doing:
        return doing
    if run.cancelling:
        return _("Runs its undo steps before it is cancelled")
    if run.status == "running":
        return _("A worker is running it")
    return _("Waits for a worker") if run.due_at else _("Waits its turn in a fan-out")


def activity(checkpoint: Checkpoint, now: int, when: When, titles: Mapping[str, str]) -> str:
    """What an open checkpoint waits for, and until when. `titles` has those of approvals, by token."""
    detail = checkpoint.detail or {}
    words = {**detail, "name": checkpoint.name, "when": checkpoint.wake_at and when(checkpoint.wake_at, now)}
    if checkpoint.status == "sleeping":
        return _("Sleeps until %(when)s") % words
    if checkpoint.status == "retrying":
        return _("Tries step “%(name)s” again at %(when)s") % words
    if checkpoint.kind in ("step", "undo"):
        return _("Waits for cluster “%(cluster)s” to run step “%(name)s”") % words
    if checkpoint.kind == "map":
        return _("Waits for its “%(name)s” children, %(done)s of %(total)s done") % words
    words["what"] = get_text_list([_awaited(token, checkpoint.name, titles) for token in detail["tokens"]])
    text = (_("Waits for %(what)s until %(when)s") if checkpoint.wake_at else _("Waits for %(what)s")) % words
    if checkpoint.replaced_by:
        return _("Replaced as the waiter by run “%(run)s”. %(waits)s") % {"run": checkpoint.replaced_by, "waits": text}
    return text


def _awaited(token: str, name: str, titles: Mapping[str, str]) -> str:
    if not token.startswith(ENGINE_PREFIX):
        return _("signal “%(token)s”") % {"token": token}
    layer, key = token.removeprefix(ENGINE_PREFIX).split(":", 1)
    return {
        "update": _("update “%(name)s”") % {"name": name},
        "webhook": _("a callback on its webhook"),
        "approval": _("a decision on “%(title)s”") % {"title": titles[token]} if token in titles else _("a decision"),
        "child": _("child run “%(id)s”") % {"id": key},
    }[layer]


def ordinary_tokens(checkpoint: Checkpoint) -> list[str]:
    return [each for each in (checkpoint.detail or {}).get("tokens", ()) if not each.startswith(ENGINE_PREFIX)]


def length_of(span: int) -> str:
    """The two largest units, such as "2h 5m"."""
    if span < instants.SECOND:
        return f"{max(span, 0) // 1000}ms"
    seconds, parts = round(span / instants.SECOND), list[str]()
    for unit, size in _UNITS:
        count, seconds = divmod(seconds, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(parts[:2]).strip()


def relative(moment: datetime, now: int) -> str:
    span = instants.from_datetime(moment) - now
    if abs(span) < instants.SECOND:
        return _("just now")
    return (_("in %(length)s") if span > 0 else _("%(length)s ago")) % {"length": length_of(abs(span))}
