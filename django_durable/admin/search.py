"""Finding runs by what people know them by: an id, a subject such as "Order 12", or a token."""

import re
import unicodedata
from typing import Any

from django.apps import apps
from django.db.models import Q

from django_durable import bounds
from django_durable.features.webhooks.models import Webhook
from django_durable.runs.run_model import Run
from django_durable.signals.models import SignalWaiter

# "12", "#12", "Order 12", "shop.Order #12", and "Order object (12)", as Django shows a model with no __str__.
_SUBJECT = re.compile(r"(?:(?P<kind>[^#]+?)(?: object)?(?: ?# ?|:? ))?(?:# ?)?\(?(?P<key>[^ #()]+)\)?")


def matching(runs: Any, term: str) -> Any:
    """The exact matches, which indexes find. Only if there is none is every run read, for a part of an id or token."""
    hooked = Webhook.objects.filter(token=term.rstrip("/").rpartition("/")[2]).values_list("signal_token", flat=True)
    waiting = SignalWaiter.objects.filter(token__in=[term, *hooked]).values_list("run", flat=True)
    ids, subjects = _readings(term)
    # As a union, each is found through its own index.
    found = Run.objects.filter(pk__in=[*ids, *waiting]).values("pk")
    found = found.union(*(Run.objects.filter(each).values("pk") for each in subjects), all=True)
    if (exact := runs.filter(pk__in=found)).exists():
        return exact
    waiters = SignalWaiter.objects.filter(token__icontains=term).values("run")
    return runs.filter(Q(pk__icontains=term) | Q(pk__in=waiters))


def _readings(term: str) -> tuple[list[str], list[Q]]:
    """The ids and the subjects that the term may stand for."""
    ids, subjects = [term], [Q(subject_id=term)]
    plain = " ".join(unicodedata.normalize("NFKC", term).split())
    parts = _SUBJECT.fullmatch(plain) if len(plain) <= 2 * bounds.NAME_LENGTH else None
    if parts is None:
        return ids, subjects
    kind, keys = (parts["kind"] or "").lower(), {parts["key"], parts["key"].lower()}
    if not kind:
        return [*ids, *keys], [*subjects, Q(subject_id__in=keys)]
    ids += [f"{kind}{joint}{key}" for joint in "-:_/" for key in keys]
    if kind == "run":
        ids += keys
    return ids, [*subjects, Q(subject_id__in=keys, subject_type__in=_labels(kind))]


def _labels(kind: str) -> list[str]:
    return [
        (model._meta.concrete_model or model)._meta.label_lower
        for model in apps.get_models()
        if kind in (model._meta.model_name, model._meta.label_lower, str(model._meta.verbose_name).lower())
    ]
