"""One repair for many runs, in short transactions beside live workers. What it has done stays done if it stops."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import Any, NamedTuple

from django.db.models import Exists, F, OuterRef, Q
from django.db.models.functions import Coalesce
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_durable import db, instants
from django_durable.db.connections import is_postgres
from django_durable.errors import RunNotFoundError, printable
from django_durable.features.repairs import acknowledgements, plans, retries, rewinds
from django_durable.features.repairs.locks import lock_for_repair
from django_durable.features.repairs.types import Retry, Rewind
from django_durable.names import check_name, digest
from django_durable.runs import endings
from django_durable.runs.batches import batches
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.rewind_state import RewindState
from django_durable.runs.run_model import Run, RunQuerySet

_BATCH = 100
ALREADY_REWOUND = gettext_lazy("This same repair has rewound it already.")
CHANGED = gettext_lazy("It has changed since it was selected.")


class RunResult(NamedTuple):
    run_id: str
    # Why it was left as it is. Empty if it was not.
    refusal: str = ""
    # The names of the steps that were set aside.
    steps: Sequence[str] = ()


class Progress(NamedTuple):
    done: int
    total: int
    # Of the batch that has just been committed.
    outcomes: Sequence[RunResult]


class Callbacks(NamedTuple):
    """Both are called in the transaction of the change, and are given the steps that it sets aside."""

    # Why a locked run that could be repaired is to be left as it is, or "".
    objection: Callable[[Run, Sequence[str]], str] = lambda run, steps: ""
    record: Callable[[Sequence[str], Sequence[str]], None] = lambda run_ids, steps: None


_NO_CALLBACKS = Callbacks()


def select(
    *,
    workflow: str | None = None,
    status: str | None = None,
    failed_at: str | None = None,
    error: str | None = None,
    since: timedelta | None = None,
) -> RunQuerySet:
    """`error` is a part of the run's error. `since` goes by a run's end, or by its start if it has not ended."""
    runs = Run.objects.all()
    if workflow is not None:
        runs = runs.filter(workflow=check_name(workflow, "workflow name"))
    if status is not None:
        runs = runs.filter(status=status)
    if failed_at is not None:
        named = Checkpoint.objects.filter(run=OuterRef("pk"), name=check_name(failed_at, "step's name"))
        position = Coalesce(OuterRef("failed_position"), OuterRef("cause_position"))
        runs = runs.filter(Exists(named.filter(position=position)), status__in=["failed", "blocked"])
    if error is not None:
        runs = runs.filter(error__contains=printable(error))
    if since is not None:
        cutoff = db.now() - instants.span(since)
        runs = runs.filter(Q(ended_at__gte=cutoff) | Q(created_at__gte=cutoff))
    return runs


def retry_all(
    runs: RunQuerySet,
    *,
    force: bool = False,
    as_is: bool = False,
    dry_run: bool = False,
    watch: Callbacks = _NO_CALLBACKS,
) -> Iterator[Progress]:
    """A run that would meet its failure again is left alone, unless `force` reopens it or `as_is` replays it."""

    def retry(run: Run) -> RunResult:
        return _repair(run, Retry(force=force, as_is=as_is), dry_run, watch)

    def at_once(some: RunQuerySet) -> list[str]:
        # A watch may object on a parent's behalf.
        return retries.retry_simple_ones(some if watch is _NO_CALLBACKS else some.filter(parent=None), dry_run=dry_run)

    def spared(some: RunQuerySet) -> dict[str, str]:
        return {run.pk: retries.nothing_to_retry(run) for run in some.filter(status="completed").only("status")}

    return _each(runs, retry, dry_run, watch, at_once, spared)


def read_target(typed: str) -> int | str:
    """A position, or else a name."""
    return int(typed) if re.fullmatch(r"\s*[0-9]{1,18}\s*", typed) else typed


def batch_name(to: int | str, redeliver: bool, label: str) -> str:
    """Not of the selection, which whoever comes back to an interrupted repair may word differently."""
    return digest(repr(to), str(redeliver), label)


def rewind_all(
    runs: RunQuerySet,
    to: int | str,
    *,
    batch: str,
    redeliver: bool = True,
    dry_run: bool = False,
    watch: Callbacks = _NO_CALLBACKS,
) -> Iterator[Progress]:
    """`batch` names this repair. Given again, as after an interruption, it rewinds no run for a second time."""
    rewinds.check_target(to)

    def rewind(run: Run) -> RunResult:
        if _is_in(batch, run.rewind_state):
            return RunResult(run.pk, str(ALREADY_REWOUND))
        if run.parent_id and _is_in(
            batch, Run.objects.filter(pk=run.parent_id).values_list("rewind_state", flat=True).first()
        ):
            return RunResult(run.pk, _("This same repair has rewound its parent."))
        return _repair(run, Rewind(to, redeliver, batch), dry_run, watch)

    return _each(runs, rewind, dry_run, watch)


def _repair(run: Run, repair: Retry | Rewind, dry_run: bool, watch: Callbacks) -> RunResult:
    if dry_run:
        plan = plans.plan(run, repair)
    else:
        plan = plans.apply(run.pk, repair, lambda locked, planned: watch.objection(locked, planned.steps))
    return RunResult(run.pk, plan.refusal, () if plan.refusal else plan.steps)


def _is_in(batch: str, rewind_state: dict[str, Any] | None) -> bool:
    return batch in RewindState(**rewind_state or {}).batches


def cancel_all(
    runs: RunQuerySet, *, compensate: bool = False, dry_run: bool = False, watch: Callbacks = _NO_CALLBACKS
) -> Iterator[Progress]:
    ended = _("It has already ended.")

    def spared(some: RunQuerySet) -> dict[str, str]:
        return dict.fromkeys(some.exclude(ended_at=None).values_list("pk", flat=True), ended)

    def cancel(run: Run) -> RunResult:
        if run.has_ended:
            return RunResult(run.pk, ended)
        if compensate and run.cancelling:
            return RunResult(run.pk, _("It is already being cancelled."))
        if not ((objection := watch.objection(run, ())) or dry_run):
            endings.cancel(run.pk, compensate=compensate)
        return RunResult(run.pk, objection)

    return _each(runs, cancel, dry_run, watch, spared=spared)


def dismiss_all(runs: RunQuerySet, *, watch: Callbacks = _NO_CALLBACKS) -> Iterator[Progress]:
    def at_once(some: RunQuerySet) -> list[str]:
        return acknowledgements.dismiss(list(some.locked().values_list("pk", flat=True)))

    refusal = _("It has not failed, or was already dismissed.")
    return _each(runs, lambda run: RunResult(run.pk, refusal), False, watch, at_once)


def _each(
    runs: RunQuerySet,
    repair: Callable[[Run], RunResult],
    dry_run: bool,
    watch: Callbacks,
    at_once: Callable[[RunQuerySet], Sequence[str]] = lambda runs: (),
    spared: Callable[[RunQuerySet], dict[str, str]] = lambda runs: {},
) -> Iterator[Progress]:
    """The first is yielded before any change.

    `at_once` repairs those of a batch that it can, and returns them. `spared` gives the refusals that need no lock.
    """
    # Listed once, so that a run which fails again is not met again. Parents first, as they see to their children.
    ids = list(runs.order_by("created_at", F("parent_token").asc(nulls_first=True), "pk").values_list("pk", flat=True))
    yield Progress(done := 0, len(ids), [])
    for batch in batches(ids, _BATCH):
        began = time.monotonic()
        with nullcontext() if dry_run else db.transaction():
            if repaired := at_once(runs.filter(pk__in=batch)):
                watch.record(repaired, ())
        settled = {**spared(runs.filter(pk__in=batch)), **dict.fromkeys(repaired, "")}
        # One at a time: a repair locks relatives too, and with several families that could deadlock.
        outcomes = [
            RunResult(pk, settled[pk]) if pk in settled else _one(runs, pk, repair, dry_run, watch) for pk in batch
        ]
        if not (dry_run or is_postgres() or db.in_transaction()):
            # SQLite has one writer and no queue for it, so workers get their turn only in a pause.
            time.sleep(min((time.monotonic() - began) / 2, 0.25))
        yield Progress(done := done + len(batch), len(ids), outcomes)


def _one(
    runs: RunQuerySet, run_id: str, repair: Callable[[Run], RunResult], dry_run: bool, watch: Callbacks
) -> RunResult:
    with suppress(RunNotFoundError), nullcontext() if dry_run else db.transaction():
        run = Run.objects.without_values().named(run_id) if dry_run else lock_for_repair(run_id)
        if runs.filter(pk=run_id).exists():
            if not (outcome := repair(run)).refusal:
                watch.record([run_id], outcome.steps)
            return outcome
    return RunResult(run_id, str(CHANGED))
