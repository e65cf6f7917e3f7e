"""What a checkpoint waits for, in words, for the admin and the command line."""

import json
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any

from django.utils.formats import number_format
from django.utils.text import get_text_list
from django.utils.translation import gettext as _

from django_durable import instants
from django_durable.errors import clipped, printable
from django_durable.models import Approval, Checkpoint
from django_durable.models.approval import approval_token
from django_durable.names import ENGINE_PREFIX, topic_in

# Puts a moment into words, given the time now.
When = Callable[[datetime, int], str]

UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


def activity(checkpoint: Checkpoint, now: int, when: When, titles: Mapping[str, str]) -> str:
    """What an open checkpoint waits for, and until when. `titles` has those of approvals, by token."""
    words = _words(checkpoint, now, when)
    if checkpoint.status == "sleeping":
        return _("Sleeps until %(when)s") % words
    if checkpoint.status == "retrying":
        return _("Tries step “%(name)s” again at %(when)s") % words
    text = _("Waits for %(what)s") % {"what": awaited(checkpoint, now, when, titles)}
    return replaced(checkpoint.replaced_by, text) if checkpoint.replaced_by else text


def awaited(checkpoint: Checkpoint, now: int, when: When, titles: Mapping[str, str]) -> str:
    """The same as a phrase, to follow "Waits for" beside others."""
    words = _words(checkpoint, now, when)
    if checkpoint.status == "sleeping":
        return _("a sleep until %(when)s") % words
    if checkpoint.status == "retrying":
        return _("another try of step “%(name)s” at %(when)s") % words
    if "limit" in words:
        return _("its turn at limit %(limit)s, for step “%(name)s”") % words
    if checkpoint.kind in ("step", "undo"):
        return _("cluster “%(cluster)s” to run step “%(name)s”") % words
    if checkpoint.kind == "map":
        return _("its “%(name)s” children, %(done)s of %(total)s done") % words
    if checkpoint.kind == "until":
        return _row(checkpoint, words, now, when)
    what = get_text_list([_source(token, checkpoint.name, titles) for token in _tokens(checkpoint)])
    return _("%(what)s until %(when)s") % {**words, "what": what} if checkpoint.wake_at else str(what)


def _row(checkpoint: Checkpoint, words: dict[str, object], now: int, when: When) -> str:
    deadline = checkpoint.detail.get("deadline")
    words = {**words, "deadline": deadline and when(instants.to_datetime(deadline), now)}
    if words["when"] in (None, words["deadline"]):
        return (_("%(name)s to match, until %(deadline)s") if deadline else _("%(name)s to match")) % words
    if deadline:
        return _("%(name)s to match, until %(deadline)s, with a look at %(when)s") % words
    return _("%(name)s to match, with a look at %(when)s") % words


def replaced(run_id: str, waits: str) -> str:
    return _("Replaced as the waiter by run “%(run)s”. %(waits)s") % {"run": run_id, "waits": waits}


def _words(checkpoint: Checkpoint, now: int, when: When) -> dict[str, object]:
    moment = checkpoint.wake_at and when(checkpoint.wake_at, now)
    return {**(checkpoint.detail or {}), "name": checkpoint.name, "when": moment}


def _source(token: str, name: str, titles: Mapping[str, str]) -> str:
    if not token.startswith(ENGINE_PREFIX):
        return _("signal “%(token)s”") % {"token": token}
    layer, key = token.removeprefix(ENGINE_PREFIX).split(":", 1)
    return {
        "update": _("update “%(name)s”") % {"name": name},
        "webhook": _("a callback on its webhook"),
        "approval": _("a decision on “%(title)s”") % {"title": titles[token]} if token in titles else _("a decision"),
        "subscriber": _("a broadcast on “%(topic)s”") % {"topic": topic_in(token)},
        "child": _("child run “%(id)s”") % {"id": key},
    }[layer]


def _tokens(checkpoint: Checkpoint) -> list[str]:
    return list((checkpoint.detail or {}).get("tokens", ()))


def ordinary_tokens(checkpoint: Checkpoint) -> list[str]:
    return [each for each in _tokens(checkpoint) if not each.startswith(ENGINE_PREFIX)]


def approvals_awaited(checkpoints: Iterable[Checkpoint]) -> list[str]:
    """The ids of the approvals that these wait for, or did."""
    prefix = approval_token("")
    return [token.removeprefix(prefix) for each in checkpoints for token in _tokens(each) if token.startswith(prefix)]


def approval_titles(checkpoints: Iterable[Checkpoint]) -> dict[str, str]:
    approvals = Approval.objects.filter(pk__in=approvals_awaited(checkpoints)).values_list("pk", "title")
    return {approval_token(pk): title for pk, title in approvals}


def pretty(value: Any) -> str:
    return printable(clipped(json.dumps(value, indent=2, ensure_ascii=False)))


def number(count: int) -> str:
    return number_format(count, use_l10n=True, force_grouping=True)


def length_of(span: int) -> str:
    """The two largest units, such as "2h 5m"."""
    if span < instants.SECOND:
        return f"{max(span, 0) // 1000}ms"
    seconds, parts = round(span / instants.SECOND), list[str]()
    for unit, size in UNITS.items():
        count, seconds = divmod(seconds, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(parts[:2]).strip()


def relative(moment: datetime, now: int) -> str:
    span = instants.from_datetime(moment) - now
    if abs(span) < instants.SECOND:
        return _("just now")
    return (_("in %(length)s") if span > 0 else _("%(length)s ago")) % {"length": length_of(abs(span))}
