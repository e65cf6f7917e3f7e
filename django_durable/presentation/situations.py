"""A sentence for each run of a list, however many checkpoints each has open."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Count, Max, Min, Q
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_durable import hooks, instants
from django_durable.errors import first_line
from django_durable.presentation import formatting
from django_durable.presentation import waits as wait_words
from django_durable.presentation.formatting import When
from django_durable.presentation.hooks import PageHooks
from django_durable.runs import checkpoint_kinds
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import OVERDUE, Run
from django_durable.signals.models import BufferedSignal

# Up to this many alike are named, and more are counted. No more than the first and the last are loaded.
_NAMED = 2
_STEPS = ("step", "undo")


class _Alike(NamedTuple):
    """A run's open checkpoints of one kind and status."""

    run_id: str
    kind: str
    status: str
    size: int
    first_pk: int
    last_pk: int
    wakes: datetime | None
    replaced: int
    replacer: str
    in_branches: int


def situations(runs: Sequence[Run], now: int, when: When) -> dict[str, str]:
    """By the run's id, in at most seven queries for all."""
    by_run: dict[str, list[_Alike]] = defaultdict(list)
    for group in (groups := _open_groups([run.pk for run in runs])):
        by_run[group.run_id].append(group)
    few = {pk for group in groups if group.size <= _NAMED for pk in (group.first_pk, group.last_pk)}
    named = {each.pk: each for each in Checkpoint.objects.filter(pk__in=few).open().without_values()}
    titles = wait_words.titles_of(named.values())
    troubles = {**_troubles([run.pk for run in runs], now), **_unread(runs)}
    lines: dict[str, str] = {}
    for each in hooks.of(PageHooks):
        lines.update(each.queue_positions([run.pk for run in runs], now, when))
    waits = {run.pk: _waits(by_run[run.pk], named, now, when, titles, lines.get(run.pk)) for run in runs}
    return {
        run.pk: troubles.get(run.pk, "") + _situation(run, by_run[run.pk], waits[run.pk], now, when) for run in runs
    }


def has_lost_its_worker(run: Run, now: int) -> bool:
    """A running run is due when its lease runs out, which a live worker never lets happen."""
    return run.status == "running" and run.due_at is not None and instants.from_datetime(run.due_at) <= now


def _troubles(run_ids: list[str], now: int) -> dict[str, str]:
    """Return what comes first in the sentence of each run whose wait may never end."""
    warnings: dict[str, str] = {}
    for each in hooks.of(PageHooks):
        warnings.update(each.warnings(run_ids, now))
    untaken = Checkpoint.objects.untaken(now - instants.span(OVERDUE)).filter(run__in=run_ids).order_by()
    for run_id in untaken.values_list("run", flat=True):
        warnings[run_id] = _("No cluster has taken its step. Is qcluster running?")
    return {run_id: f"{text} " for run_id, text in warnings.items()}


def _unread(runs: Sequence[Run]) -> dict[str, str]:
    ended = [run.pk for run in runs if run.restartable and run.has_ended]
    tokens = BufferedSignal.objects.filter(restarts__in=ended, routed=True).values_list("restarts", "token")
    text = _("It ended without reading a signal on “%(token)s”. Restart or retry it, or delete the buffered signal.")
    return {str(run_id): f"{text % {'token': token}} " for run_id, token in tokens.order_by().distinct()}


def _open_groups(run_ids: list[str]) -> list[_Alike]:
    groups = (
        Checkpoint.objects.filter(run__in=run_ids)
        .open()
        .values_list("run", "kind", "status")
        .annotate(
            size=Count("pk"),
            first_pk=Min("pk"),
            last_pk=Max("pk"),
            wakes=Min("wake_at"),
            replaced=Count("pk", filter=Q(replaced_by__gt="")),
            replacer=Max("replaced_by"),
            in_branches=Count("seen"),
        )
        .order_by("first_pk")
    )
    return [_Alike(*each) for each in groups]


def _situation(run: Run, groups: list[_Alike], waits: str, now: int, when: When) -> str:
    if run.error and run.status != "running":
        return first_line(run.error)
    if run.ended_at:
        return _("Ended %(ago)s") % {"ago": formatting.relative(run.ended_at, now)}
    if run.due_at and has_lost_its_worker(run, now):
        text = _("Its worker stopped answering, and the lease ran out %(ago)s. Waits for another worker to take over")
        return text % {"ago": formatting.relative(run.due_at, now)}
    if run.due_at and (late := now - instants.from_datetime(run.due_at)) >= instants.span(OVERDUE):
        text = _("Overdue by %(late)s. Is a worker running that has this workflow and queue?")
        return text % {"late": formatting.length_of(late)}
    if waits and (run.status == "suspended" or (run.status == "pending" and not run.due_at)):
        return waits
    if run.cancelling:
        return _("Runs its undo steps before it is cancelled")
    if run.status == "running" and waits and any(group.in_branches for group in groups):
        return _("A worker is running it. %(waits)s") % {"waits": waits}
    if run.status == "running":
        return _("A worker is running it")
    if run.status == "pending" and run.due_at and instants.from_datetime(run.due_at) > now:
        return _("Is not due until %(when)s") % {"when": when(run.due_at, now)}
    return _("Waits for a worker") if run.due_at else _("Waits its turn in a fan-out")


def _waits(
    groups: list[_Alike],
    named: Mapping[int, Checkpoint],
    now: int,
    when: When,
    titles: dict[str, str],
    line: str | None,
) -> str:
    phrases = []
    if line:
        # It stands for the open steps, since those that wait for a limit wait behind the first.
        phrases, groups = [line], [each for each in groups if not (each.kind in _STEPS and each.status == "waiting")]
    elif sum(group.size for group in groups) == 1 and groups[0].first_pk in named:
        return wait_words.activity(named[groups[0].first_pk], now, when, titles)
    for group in groups:
        if group.size > _NAMED:
            phrases.append(_counted(group, now, when))
        else:
            # One that has ended since it was counted is not among the named.
            still_open = [named[pk] for pk in sorted({group.first_pk, group.last_pk}) if pk in named]
            phrases += [wait_words.awaited(each, now, when, titles) for each in still_open]
    if not phrases:
        return ""
    text = _("Waits for %(what)s") % {"what": _listed(phrases)}
    replaced = sum(group.replaced for group in groups)
    if replaced == 1:
        return wait_words.replaced(max(group.replacer for group in groups), text)
    if replaced:
        words = ngettext(
            "Replaced as the waiter in %(count)s wait. %(waits)s",
            "Replaced as the waiter in %(count)s waits. %(waits)s",
            replaced,
        )
        return words % {"count": formatting.number(replaced), "waits": text}
    return text


def _listed(phrases: list[str]) -> str:
    """With semicolons, since the phrases and their dates have commas of their own."""
    *others, last = phrases
    if not others:
        return last
    form = _("%(first)s, and %(last)s") if len(others) == 1 else _("%(first)s; and %(last)s")
    return form % {"first": "; ".join(others), "last": last}


def _counted(group: _Alike, now: int, when: When) -> str:
    size = group.size
    if group.status == "retrying":
        noun: Any = ngettext("%(count)s step to be tried again", "%(count)s steps to be tried again", size)
    else:
        noun = checkpoint_kinds.named(group.kind).plural or checkpoint_kinds.STEPS
    what = noun % {"number": size, "count": formatting.number(size)}
    if group.wakes is None or (group.kind, group.status) == ("step", "waiting"):
        return what
    is_retry = group.status == "retrying"
    form = _("%(what)s, the first at %(when)s") if is_retry else _("%(what)s, the first until %(when)s")
    return form % {"what": what, "when": when(group.wakes, now)}
