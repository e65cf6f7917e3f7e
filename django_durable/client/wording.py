"""What a run is doing, in words, for the admin and the command line."""

from collections.abc import Callable, Sequence
from datetime import datetime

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
    for checkpoint in current.values():
        if checkpoint.kind == "decision":
            checkpoint.name = titles.get(checkpoint.detail["tokens"][0], checkpoint.name)
    return {run.pk: _situation(run, current.get(run.pk), now, when) for run in runs}


def is_overdue(run: Run, now: int) -> bool:
    return run.due_at is not None and now - instants.from_datetime(run.due_at) >= instants.span(OVERDUE)


def _situation(run: Run, current: Checkpoint | None, now: int, when: When) -> str:
    if run.error and run.status != "running":
        return first_line(run.error)
    if run.ended_at:
        return _("Ended %(ago)s") % {"ago": relative(run.ended_at, now)}
    if run.due_at and is_overdue(run, now):
        late = length_of(now - instants.from_datetime(run.due_at))
        return _("Overdue by %(late)s. Is a worker running that has this workflow and queue?") % {"late": late}
    if run.status == "suspended" and current:
        return activity(current, now, when)
    if run.cancelling:
        return _("Runs its undo steps before it is cancelled")
    if run.status == "running":
        return _("A worker is running it")
    return _("Waits for a worker") if run.due_at else _("Waits its turn in a fan-out")


def activity(checkpoint: Checkpoint, now: int, when: When) -> str:
    """What an open checkpoint waits for, and until when."""
    detail = checkpoint.detail or {}
    # A builder's wait has a name of its own, and it is the token that an operator must send to.
    name = (checkpoint.kind == "signal" and next(iter(ordinary_tokens(checkpoint)), None)) or checkpoint.name
    words = {**detail, "name": name, "when": checkpoint.wake_at and when(checkpoint.wake_at, now)}
    if checkpoint.status == "sleeping":
        return _("Sleeps until %(when)s") % words
    if checkpoint.status == "retrying":
        return _("Tries step “%(name)s” again at %(when)s") % words
    if checkpoint.kind in ("step", "undo"):
        return _("Waits for cluster “%(cluster)s” to run step “%(name)s”") % words
    waits = {
        "signal": _("Waits for signal “%(name)s”"),
        "update": _("Waits for update “%(name)s”"),
        "any": _("Waits for any of %(name)s"),
        "callback": _("Waits for a callback on its webhook"),
        "decision": _("Waits for a decision on “%(name)s”"),
        "join": _("Waits for child “%(name)s”"),
        "map": _("Waits for its “%(name)s” children, %(done)s of %(total)s done"),
    }
    text = waits[checkpoint.kind] % words
    if checkpoint.wake_at:
        text = _("%(waits)s until %(when)s") % {"waits": text, "when": words["when"]}
    if checkpoint.replaced_by:
        text = _("Replaced as the waiter by run “%(run)s”. %(waits)s") % {"run": checkpoint.replaced_by, "waits": text}
    return text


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
