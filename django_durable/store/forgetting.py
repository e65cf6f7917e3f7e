"""Deleting all that is stored about one object."""

import json

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db.models import Model

from django_durable import db
from django_durable.errors import ConfigError
from django_durable.models import BufferedSignal, Checkpoint, Run, SetAside, SignalReceipt, Webhook
from django_durable.models.run import subject_key
from django_durable.names import ENGINE_PREFIX
from django_durable.store import endings, timetable
from django_durable.store.families import batches, lock_with_descendants
from django_durable.store.restarts import Start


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
        # First, so that a run which one of them is starting is found too.
        timetable.forget(subject)
        runs = lock_with_descendants(Run.objects.for_subject(subject))
        endings.cancel_families([pk for pk, is_unfinished in runs.items() if is_unfinished], compensate=False)
        # Children first, or each batch would rewrite the next one's rows.
        for ids in batches(list(reversed(runs))):
            for calls in (Checkpoint.objects, SetAside.objects):
                own_tokens = calls.filter(run__in=ids, token__startswith=ENGINE_PREFIX).values("token")
                SignalReceipt.objects.filter(token__in=own_tokens).delete()
            Webhook.objects.filter(minted_from__in=ids).delete()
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
