"""Deleting all that is stored about one object."""

import json
from collections.abc import Sequence
from contextlib import suppress

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import connections
from django.db.models import Model, Q
from django.utils.translation import ngettext

from django_durable import db, hooks, tenancy
from django_durable.db.columns import PREFIX, from_column
from django_durable.db.connections import in_turns, is_postgres
from django_durable.db.encryption import UnreadableValueError
from django_durable.db.fields import raw_text
from django_durable.errors import ConfigError, RunNotFoundError
from django_durable.features.audit import store as audit
from django_durable.features.children import cancelling
from django_durable.features.children.store import lock_with_descendants
from django_durable.features.retention import logs, messages
from django_durable.features.schedules.models import Schedule
from django_durable.log import logger
from django_durable.names import ENGINE_PREFIX
from django_durable.presentation.formatting import number
from django_durable.runs import endings, subjects
from django_durable.runs.batches import batches
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.hooks import RunHooks
from django_durable.runs.restarts import Start
from django_durable.runs.run_model import Run
from django_durable.runs.subjects import SubjectKey
from django_durable.runs.undo import Undo
from django_durable.signals.models import BufferedSignal, SignalReceipt


def unsaved_subject(label: str, pk: str, database: str | None = None) -> Model:
    """Return an unsaved instance of the model `label` with this primary key, since the real object may be gone."""
    try:
        model = apps.get_model(label)
    except (LookupError, ValueError):
        raise ConfigError(f"There is no model {label!r}. Give its app and its name, as in shop.Order.") from None
    try:
        subject: Model = model(pk=model._meta.pk.to_python(pk))
    except (ValidationError, ValueError):
        raise ConfigError(f"{pk!r} is not a primary key of {label}. Check the key.") from None
    if database is not None and database not in connections:
        raise ConfigError(f"There is no database {database!r}. Give one of the aliases in DATABASES.")
    subject._state.db = database
    return subject


def runs_to_delete(subject: Model) -> list[str]:
    """Return the ids of the subject's runs and of their descendants, parents first. It takes no lock."""
    found: dict[str, None] = {}
    level = [Run.objects.to_forget_with(subject)]
    while ids := [pk for runs in level for pk in runs.values_list("pk", flat=True) if pk not in found]:
        found.update(dict.fromkeys(ids))
        level = [Run.unscoped.filter(parent__in=batch) for batch in batches(ids)]
    return list(found)


def would_skip_tenants(subject: Model) -> bool:
    """Return whether the caller has no tenant, while some tenant has something about the subject."""
    if tenancy.scope() != tenancy.only(None):
        return False
    with tenancy.within(tenancy.EVERY_TENANT):
        return (
            Run.objects.to_forget_with(subject).filter(tenant__isnull=False).exists()
            or Schedule.objects.for_subject(subject).filter(tenant__isnull=False).exists()
            or audit.from_before_restarts(subject).filter(run__tenant__isnull=False).exists()
            or messages.tenants_have_any(subject)
        )


def forget(subject: Model, already_deleted: int = 0) -> int:
    """Cancel and delete the subject's runs and their descendants, and all else about it. Return the number of runs."""
    deleted = already_deleted + (delete_many_in_batches(subject) if needs_batches(subject) else 0)
    with db.transaction():
        logs.forget_subject(subject)
        # Schedules are deleted first, so that a run which one of them is starting right now is found below.
        for each in hooks.of(RunHooks):
            each.on_forget_subject(subject)
        runs = _lock_runs(subject)
        messages.forget_subject(subject)
        # Delete children before parents. Otherwise each batch would update the `parent` of the next batch's rows.
        for ids in batches(list(reversed(runs))):
            _erase(ids)
        _forget_restarts(subject)
        # This follows the runs' locks, so that a restart which was under way has committed.
        audit.from_before_restarts(subject).delete()
        deleted += len(runs)
        audit.record("forget", [None], report(subject, deleted))
    for each in hooks.of(RunHooks):
        each.after_deleting()
    return deleted


def _lock_runs(subject: Model) -> dict[str, bool]:
    """Lock the subject's runs and their descendants, as `lock_with_descendants` does."""
    runs = lock_with_descendants(Run.objects.to_forget_with(subject))
    # While this waited for a parent's row, that parent may have cut off its children, which were then linked.
    while missed := set(Run.objects.to_forget_with(subject).values_list("pk", flat=True)) - runs.keys():
        for batch in batches(sorted(missed)):
            runs.update(lock_with_descendants(Run.unscoped.filter(pk__in=batch)))
    return runs


def report(subject: Model, count: int) -> str:
    """Say what was forgotten. It gives neither the subject's key nor a run's id, since either may name a person."""
    text = ngettext(
        "Forgot one %(name)s, and deleted %(count)s run.", "Forgot one %(name)s, and deleted %(count)s runs.", count
    )
    return text % {"name": subject._meta.verbose_name, "count": number(count)}


def needs_batches(subject: Model) -> bool:
    """Return whether one transaction would lock a site out of SQLite, and the caller has not begun one already."""
    if is_postgres() or db.in_transaction():
        return False
    return len(runs_to_delete(subject)) > cancelling.BATCH


def delete_many_in_batches(subject: Model) -> int:
    """Delete all but the first of very many runs, in transactions that do not lock a site out of SQLite.

    Parents go last, so that what is left after an interruption can still be found. Return how many were deleted.
    """
    run_ids = runs_to_delete(subject)
    # Another caller may have deleted them since `needs_batches` looked.
    if len(run_ids) <= cancelling.BATCH:
        return 0
    for run_id in Run.objects.to_forget_with(subject).unfinished().values_list("pk", flat=True):
        with suppress(RunNotFoundError):
            endings.cancel(run_id, Undo.NONE)
    left = list(batches(run_ids[cancelling.BATCH :]))
    counts = []

    def delete_last() -> bool:
        counts.append(_erase(left.pop()))
        return bool(left)

    in_turns(delete_last)
    return sum(counts)


def _erase(run_ids: Sequence[str]) -> int:
    """Delete runs as `cancel_and_delete` does, and also what they leave on their tokens and in logs."""
    logs.forget_runs(run_ids)
    messages.forget_tokens(run_ids)
    return cancel_and_delete(run_ids)


def cancel_and_delete(run_ids: Sequence[str]) -> int:
    """Cancel and delete locked runs, with all that belongs to them. Return how many existed."""
    runs = Run.unscoped.filter(pk__in=run_ids)
    unfinished = runs.lock_unfinished()
    if unfinished:
        endings.cancel_locked(unfinished, Undo.NONE)
    for each in hooks.of(RunHooks):
        each.on_forget(run_ids)
    own_tokens = Checkpoint.unscoped.filter(run__in=run_ids, token__startswith=ENGINE_PREFIX).values("token")
    SignalReceipt.unscoped.filter(token__in=own_tokens).delete()
    BufferedSignal.unscoped.filter(addressee__in=run_ids).delete()
    return runs.only("pk").delete()[1].get(Run._meta.label, 0)


def _forget_restarts(subject: Model) -> None:
    """Delete the signals that would restart a run with this subject.

    The run that has the id now may be about something else, and then these signals were not deleted with it. This is
    for those of format 2, which are not linked to their subject.
    """
    keys = subjects.keys_of(subject)
    restarting = BufferedSignal.objects.filter(addressee__isnull=False, restart_with__isnull=False)
    for subject_id in {key.subject_id for key in keys}:
        # The database cannot search what is encrypted, or in a file.
        may_match = Q(raw__contains=json.dumps(subject_id)) | Q(raw__startswith=PREFIX)
        candidates = restarting.alias(raw=raw_text("restart_with")).filter(may_match)
        for pk, run_id, raw in candidates.values_list("pk", "addressee", raw_text("restart_with")):
            try:
                columns = Start.loads(str(run_id), from_column(raw)).shared_columns
            except UnreadableValueError as error:
                # One signal whose key or file is lost must not keep every subject from being forgotten.
                logger.warning("A signal that restarts run %r stays, since its subject is unknown: %s", run_id, error)
                continue
            stored = SubjectKey(columns["subject_type"], subject_id, columns["subject_db"] or keys[0].subject_db)
            if columns["subject_id"] == subject_id and stored in keys:
                BufferedSignal.unscoped.filter(pk=pk).delete()
