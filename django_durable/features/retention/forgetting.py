"""Deleting all that is stored about one object."""

import json

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db.models import Model

from django_durable import db, hooks
from django_durable.errors import ConfigError
from django_durable.features.children import store as children_store
from django_durable.features.children.store import lock_with_descendants
from django_durable.names import ENGINE_PREFIX
from django_durable.runs.batches import batches
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.hooks import RunHooks
from django_durable.runs.restarts import Start
from django_durable.runs.run_model import Run, subject_key
from django_durable.signals.models import BufferedSignal, SignalReceipt


def unsaved_subject(label: str, pk: str) -> Model:
    """Return an unsaved instance of the model `label` with this primary key, since the real object may be gone."""
    try:
        model = apps.get_model(label)
    except (LookupError, ValueError):
        raise ConfigError(f"There is no model {label!r}. Give its app and its name, as in shop.Order.") from None
    try:
        subject: Model = model(pk=model._meta.pk.to_python(pk))
    except (ValidationError, ValueError):
        raise ConfigError(f"{pk!r} is not a primary key of {label}. Check the key.") from None
    return subject


def forget(subject: Model) -> int:
    """Cancel and delete the subject's runs and their descendants, in one transaction. Return how many were deleted."""
    with db.transaction():
        # Schedules are deleted first, so that a run which one of them is starting right now is found below.
        for each in hooks.of(RunHooks):
            each.on_forget_subject(subject)
        runs = lock_with_descendants(Run.objects.for_subject(subject))
        children_store.cancel_with_descendants(
            [pk for pk, is_unfinished in runs.items() if is_unfinished], compensate=False
        )
        # Delete children before parents. Otherwise each batch would update the `parent` of the next batch's rows.
        for ids in batches(list(reversed(runs))):
            for each in hooks.of(RunHooks):
                each.on_forget(ids)
            own_tokens = Checkpoint.objects.filter(run__in=ids, token__startswith=ENGINE_PREFIX).values("token")
            SignalReceipt.objects.filter(token__in=own_tokens).delete()
            BufferedSignal.objects.filter(restarts__in=ids).delete()
            Run.objects.filter(pk__in=ids).only("pk").delete()
        _forget_restarts(subject)
    return len(runs)


def _forget_restarts(subject: Model) -> None:
    """Delete the signals that would restart a run with this subject.

    The run that has the id now may be about something else, and then these signals were not deleted with it.
    """
    key = subject_key(subject)
    candidates = BufferedSignal.objects.filter(restarts__isnull=False, restart_with__contains=json.dumps(key[1]))
    for pk, run_id, text in candidates.values_list("pk", "restarts", "restart_with"):
        columns = Start.loads(str(run_id), str(text)).shared_columns
        if (columns["subject_type"], columns["subject_id"]) == key:
            BufferedSignal.objects.filter(pk=pk).delete()
