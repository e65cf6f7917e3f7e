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


def stand_in(label: str, pk: str) -> Model:
    """An unsaved instance with that key, for an object that may be gone."""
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
    """Returns how many runs were deleted, descendants included."""
    with db.transaction():
        # First, so that a run which a schedule is starting is found too.
        for each in hooks.of(RunHooks):
            each.on_forget_subject(subject)
        runs = lock_with_descendants(Run.objects.for_subject(subject))
        children_store.cancel_families([pk for pk, is_unfinished in runs.items() if is_unfinished], compensate=False)
        # Children first, or each batch would rewrite the next one's rows.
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
    """The signals that would start a run about it, under an id whose present run is about something else."""
    key = subject_key(subject)
    likely = BufferedSignal.objects.filter(restarts__isnull=False, restart_with__contains=json.dumps(key[1]))
    for pk, run_id, text in likely.values_list("pk", "restarts", "restart_with"):
        terms = Start.loads(str(run_id), str(text)).terms
        if (terms["subject_type"], terms["subject_id"]) == key:
            BufferedSignal.objects.filter(pk=pk).delete()
