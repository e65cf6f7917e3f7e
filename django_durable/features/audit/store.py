"""Writes the audit trail, for the actor of `runs/actors.py`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django.db.models import Model, Q, QuerySet, Value
from django.db.models.functions import StrIndex
from django.db.models.lookups import GreaterThan

from django_durable import db, tenancy
from django_durable.db.dialects import Dialect, Statement, to_json
from django_durable.errors import printable
from django_durable.features.audit.models import AuditEntry, restarting
from django_durable.runs import actors, orphans, subjects
from django_durable.runs.batches import batches
from django_durable.runs.run_model import Run

# The `about` of an entry from before its run was restarted.
_EARLIER_RUN = "earlier run"


def record(action: str, run_ids: Sequence[str | None], detail: str = "", about: str | None = None) -> list[int]:
    """Add an entry for each run, and return the entries' ids. A run id of None adds one that is about no run."""
    actor = actors.current()
    shared = {
        "action": action,
        "username": actor.username,
        "via": actor.via,
        "reason": actor.reason,
        "detail": printable(detail),
        "about": about,
        "at": db.now(),
    }
    entries = [AuditEntry(run_id=each, tenant=None if each else tenancy.scope().tenant, **shared) for each in run_ids]
    AuditEntry.unscoped.bulk_create(entries, batch_size=500)
    if actor.via == "admin":
        actor.entries += entries
    return [each.pk for each in entries]


def copy(entry_id: int, run_ids: Sequence[str]) -> None:
    """Give each run a copy of an entry, unless it has one."""
    _copy(entry_id=entry_id, run_ids=to_json(list(run_ids)))


@Statement
def _copy(sql: Dialect) -> str:
    return f"""
        WITH given(run_id) AS ({sql.texts("run_ids")})
        INSERT INTO durable_audit (run_id, action, username, via, reason, detail, at)
        SELECT given.run_id, entry.action, entry.username, entry.via, entry.reason, entry.detail, entry.at
        FROM durable_audit entry CROSS JOIN given
        WHERE entry.id = %(entry_id)s AND (
            SELECT min(own.id) FROM durable_audit own
            WHERE own.run_id = given.run_id AND own.at = entry.at AND own.action = entry.action AND own.id > entry.id
        ) IS NULL
        RETURNING 1"""


@contextmanager
def kept_across_restart(run_id: str) -> Iterator[None]:
    """Keep a run's entries while the block deletes the run and inserts a new one with its id."""
    recent = AuditEntry.unscoped.filter(run=run_id, about=None)
    if recent.exists():
        # The new run may be about someone else, and `forget()` must still find these entries.
        former_subjects = json.dumps(list(orphans.subjects_with_ancestors(run_id)))
        recent.update(about=_EARLIER_RUN, former_subjects=former_subjects)
    token = restarting.set(run_id)
    try:
        yield
    finally:
        restarting.reset(token)


def from_before_restarts(subject: Model) -> QuerySet[AuditEntry]:
    """Return the entries in scope whose run was about the subject until it was restarted.

    This reads the entries of all restarted runs, which is cheap enough for an erasure.
    """
    condition = Q()
    for key in subjects.keys_of(subject):
        for stored in (key, key._replace(subject_db=None)):
            # SQLite's `contains` ignores case.
            condition |= Q(GreaterThan(StrIndex("former_subjects", Value(json.dumps(stored))), 0))
    return AuditEntry.objects.filter(condition, about=_EARLIER_RUN)


def describe(action: str, targets: Sequence[Any], detail: str) -> None:
    """Put what the admin has done to the targets into words.

    A function such as `cancel()` has written its own entry, which gets the words. Any other target gets a new entry.
    """
    actor = actors.current()
    wanted = {_run_id_and_about(each) for each in targets}
    written = [each for each in actor.entries if (each.run_id, each.about) in wanted]
    actor.entries.clear()
    AuditEntry.unscoped.filter(pk__in=[each.pk for each in written]).update(detail=printable(detail))
    missing = wanted - {(each.run_id, each.about) for each in written}
    for about in {about for _run_id, about in missing}:
        record(action, [run_id for run_id, each in missing if each == about], detail, about)
    actor.entries.clear()


def _run_id_and_about(target: Model | None) -> tuple[str | None, str | None]:
    """Return the `run_id` and the `about` of the entries for a row. A row that belongs to a run has that run's."""
    run_id = target.pk if isinstance(target, Run) else getattr(target, "run_id", None)
    if run_id or target is None:
        return run_id, None
    return None, _about(type(target), target.pk)


def _about(model: type[Model], pk: object) -> str:
    return f"{model._meta.model_name}:{pk}"


def entries_about(target: Model) -> QuerySet[AuditEntry]:
    """Return the entries about a row, oldest first."""
    run_id, about = _run_id_and_about(target)
    return AuditEntry.unscoped.filter(run=run_id) if run_id else AuditEntry.unscoped.filter(about=about)


def forget_rows(rows: QuerySet[Any]) -> None:
    """Delete the entries about these rows."""
    for batch in batches([_about(rows.model, pk) for pk in rows.values_list("pk", flat=True)]):
        AuditEntry.unscoped.filter(about__in=batch).delete()
