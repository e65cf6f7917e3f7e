"""Describes each run of a list in a sentence, at a cost that does not grow with its number of open checkpoints."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Count, Exists, Max, Min, OuterRef, Q
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_durable import hooks, instants, tenant_names
from django_durable.db import columns
from django_durable.errors import first_line
from django_durable.names import ENGINE_PREFIX
from django_durable.presentation import formatting
from django_durable.presentation import waits as wait_words
from django_durable.presentation.formatting import TimeFormatter
from django_durable.presentation.hooks import PageHooks
from django_durable.presentation.masking import masked
from django_durable.runs import checkpoint_kinds
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import OVERDUE, Run
from django_durable.signals.models import UNREAD_PREFIX, BufferedSignal, SignalWaiter

# A group of up to this many checkpoints is listed one by one, and a larger group is only counted. It cannot be more
# than 2, because only a group's first and last checkpoints are loaded.
_MAX_LISTED = 2


class _CheckpointGroup(NamedTuple):
    """A summary of a run's open checkpoints of one kind and status."""

    run_id: str
    kind: str
    status: str
    size: int
    first_pk: int
    last_pk: int
    first_wake_at: datetime | None
    # How many of the waits lost their token to another run, and the id of one such run.
    replaced: int
    replacer: str
    # How many of the checkpoints are in branches.
    in_branches: int


@columns.placeholders()
def situations(runs: Sequence[Run], now: int, when: TimeFormatter) -> dict[str, str]:
    """Return a sentence about each run's state, by run id. It takes at most nine queries for all the runs."""
    run_ids = [run.pk for run in runs]
    groups = _open_groups(run_ids)
    by_run: dict[str, list[_CheckpointGroup]] = defaultdict(list)
    for group in groups:
        by_run[group.run_id].append(group)
    pks_to_load = {pk for group in groups if group.size <= _MAX_LISTED for pk in (group.first_pk, group.last_pk)}
    loaded = {each.pk: each for each in Checkpoint.unscoped.filter(pk__in=pks_to_load).open().without_values()}
    titles = wait_words.titles_of(loaded.values())
    warnings = {**_wait_warnings(run_ids, now), **_callback_warnings(runs), **_unread_signal_warnings(runs)}
    queue_positions: dict[str, str] = {}
    pauses: dict[str, str] = {}
    for each in hooks.of(PageHooks):
        queue_positions.update(each.queue_positions(run_ids, now, when))
        pauses.update(each.pauses(runs, now, when))
    waits = {
        run.pk: _describe_waits(by_run[run.pk], loaded, now, when, titles, queue_positions.get(run.pk)) for run in runs
    }
    answered = _answered({group.run_id for group in groups if group.status == "waiting"})
    sentences = {}
    for run in runs:
        if run.pk in answered and run.status == "suspended":
            waits[run.pk] = "" if run.pk in pauses else _("Has been answered, and waits for a worker")
        if run.pk in pauses:
            situation = f"{pauses[run.pk]} {_paused_situation(run, waits[run.pk], now)}"
        else:
            situation = _situation(run, by_run[run.pk], waits[run.pk], now, when)
        sentences[run.pk] = warnings.get(run.pk, "") + situation
    return sentences


def _answered(run_ids: set[str]) -> set[str]:
    """Return the ids of those runs for which a signal has arrived that no worker has routed."""
    unrouted = BufferedSignal.unscoped.filter(routed=False, token=OuterRef("token"))
    return set(SignalWaiter.unscoped.filter(Exists(unrouted), run__in=run_ids).values_list("run", flat=True))


def has_lost_its_worker(run: Run, now: int) -> bool:
    """Return whether the run is running on an expired lease.

    A running run's `due_at` is its lease's expiry, which a live worker keeps in the future.
    """
    return run.status == "running" and run.due_at is not None and instants.from_datetime(run.due_at) <= now


def _wait_warnings(run_ids: list[str], now: int) -> dict[str, str]:
    """Return a warning, by run id, for each run whose wait may never end. It opens the run's sentence."""
    warnings: dict[str, str] = {}
    for each in hooks.of(PageHooks):
        warnings.update(each.warnings(run_ids, now))
    untaken = Checkpoint.unscoped.stuck_on_cluster(now - instants.span(OVERDUE)).filter(run__in=run_ids).order_by()
    for run_id in untaken.values_list("run", flat=True):
        warnings[run_id] = _("No cluster has taken its step. Is a django-q2 or Celery worker serving it?")
    return {run_id: f"{text} " for run_id, text in warnings.items()}


def _unread_signal_warnings(runs: Sequence[Run]) -> dict[str, str]:
    """Return a warning, by run id, for each run that has left a signal unread."""
    unread = BufferedSignal.unscoped.filter(addressee__in=[run.pk for run in runs]).unread()
    warnings = {}
    for run_id, token in unread.values_list("addressee", "token").order_by().distinct():
        if token.startswith(UNREAD_PREFIX):
            text = _("It went on without reading a callback or an update. Handle that buffered signal, and delete it.")
        elif token.startswith(ENGINE_PREFIX):
            text = _("It ended without reading a callback or an update. Handle that buffered signal, and delete it.")
        else:
            text = _(
                "It ended without reading a signal on “%(token)s”. Restart or retry it, or delete the buffered signal."
            ) % {"token": tenant_names.local(token)}
        warnings[str(run_id)] = f"{text} "
    return warnings


def _callback_warnings(runs: Sequence[Run]) -> dict[str, str]:
    """Return a warning, by run id, for each run in which an on_commit callback has raised."""
    text = _("%(error)s Do its work by other means, and dismiss the run.")
    return {run.pk: f"{text % {'error': masked(run.callback_error)}} " for run in runs if run.callback_error}


def _open_groups(run_ids: list[str]) -> list[_CheckpointGroup]:
    """Summarise the runs' open checkpoints by run, kind and status, in one query."""
    groups = (
        Checkpoint.unscoped.filter(run__in=run_ids)
        .open()
        .values_list("run", "kind", "status")
        .annotate(
            size=Count("pk"),
            first_pk=Min("pk"),
            last_pk=Max("pk"),
            first_wake_at=Min("wake_at"),
            replaced=Count("pk", filter=Q(replaced_by__gt="")),
            replacer=Max("replaced_by"),
            in_branches=Count("seen"),
        )
        .order_by("first_pk")
    )
    return [_CheckpointGroup(*each) for each in groups]


def _paused_situation(run: Run, waits: str, now: int) -> str:
    """Return the sentence for a run that is paused."""
    if run.status == "running" and not has_lost_its_worker(run, now):
        return _("A worker is finishing its steps in flight")
    if run.status == "blocked":
        return first_line(run.error)
    is_due = run.due_at is not None and instants.from_datetime(run.due_at) <= now
    return waits if waits and not is_due else _("Waits to be resumed")


def _situation(run: Run, groups: list[_CheckpointGroup], waits: str, now: int, when: TimeFormatter) -> str:
    """Return the sentence for one run. `waits` describes its open checkpoints, or is empty."""
    if run.error and run.status != "running":
        return first_line(run.error)
    if run.ended_at:
        return _("Ended %(ago)s") % {"ago": formatting.relative(run.ended_at, now)}
    if run.due_at and has_lost_its_worker(run, now):
        text = _("Its worker stopped answering, and the lease ran out %(ago)s. Waits for another worker to take over")
        return text % {"ago": formatting.relative(run.due_at, now)}
    late = now - instants.from_datetime(run.due_at) if run.due_at else 0
    if late >= instants.span(OVERDUE):
        text = _("Overdue by %(late)s. Is a worker running that has this workflow and queue?")
        return text % {"late": formatting.format_duration(late)}
    is_waiting = run.status == "suspended" or (run.status == "pending" and not run.due_at)
    if waits and is_waiting:
        return waits
    if run.expired:
        return _("Has missed its deadline, and runs its undo steps before it fails")
    if run.cancelling:
        return _("Runs its undo steps before it is cancelled")
    if run.status == "running" and waits and any(group.in_branches for group in groups):
        return _("A worker is running it. %(waits)s") % {"waits": waits}
    if run.status == "running":
        return _("A worker is running it")
    if run.status == "pending" and run.due_at and instants.from_datetime(run.due_at) > now:
        return _("Is not due until %(when)s") % {"when": when(run.due_at, now)}
    return _("Waits for a worker") if run.due_at else _("Waits its turn in a fan-out")


def _describe_waits(
    groups: list[_CheckpointGroup],
    loaded: Mapping[int, Checkpoint],
    now: int,
    when: TimeFormatter,
    titles: dict[str, str],
    queue_position: str | None,
) -> str:
    """Return a sentence that says what one run waits for, or "" if it waits for nothing.

    `loaded` has the checkpoints of the small groups, by primary key. `queue_position` describes the run's place in a
    limit's queue, if it has one.
    """
    phrases = []
    if queue_position:
        # The queue position replaces the waiting steps, since steps that wait for a limit queue behind the first.
        phrases = [queue_position]
        groups = [each for each in groups if not (each.kind in wait_words.STEP_KINDS and each.status == "waiting")]
    elif sum(group.size for group in groups) == 1 and groups[0].first_pk in loaded:
        return wait_words.activity(loaded[groups[0].first_pk], now, when, titles)
    for group in groups:
        if group.size > _MAX_LISTED:
            phrases.append(_describe_by_count(group, now, when))
        else:
            # A checkpoint that has ended since it was counted was not loaded.
            still_open = [loaded[pk] for pk in sorted({group.first_pk, group.last_pk}) if pk in loaded]
            phrases += [wait_words.awaited(each, now, when, titles) for each in still_open]
    if not phrases:
        return ""
    text = _("Waits for %(what)s") % {"what": _join_phrases(phrases)}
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


def _join_phrases(phrases: list[str]) -> str:
    """Join phrases into a list. It uses semicolons, since the phrases and their dates contain commas."""
    *others, last = phrases
    if not others:
        return last
    template = _("%(first)s, and %(last)s") if len(others) == 1 else _("%(first)s; and %(last)s")
    return template % {"first": "; ".join(others), "last": last}


def _describe_by_count(group: _CheckpointGroup, now: int, when: TimeFormatter) -> str:
    """Describe a large group by its size and, where that applies, its earliest wake time."""
    size = group.size
    if group.status == "retrying":
        noun: Any = ngettext("%(count)s step to be tried again", "%(count)s steps to be tried again", size)
    else:
        noun = checkpoint_kinds.named(group.kind).plural or checkpoint_kinds.STEPS
    what: str = noun % {"number": size, "count": formatting.number(size)}
    if group.first_wake_at is None or (group.kind, group.status) == ("step", "waiting"):
        return what
    is_retry = group.status == "retrying"
    template = _("%(what)s, the first at %(when)s") if is_retry else _("%(what)s, the first until %(when)s")
    return template % {"what": what, "when": when(group.first_wake_at, now)}
