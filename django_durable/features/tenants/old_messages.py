"""Lets a tenant erase the signals and broadcasts from before TENANCY that are about its subjects.

Such a message keeps its old name, since runs of several tenants may have used it. The tenant gets a copy of its link.
"""

from collections.abc import Iterable

from django.db.models import Q

from django_durable.db.scoping import tenant_in
from django_durable.runs.subject_model import SubjectLink
from django_durable.runs.subjects import SubjectKey

_COLUMNS = (*SubjectKey._fields, "token", "topic", "signal_id", "idempotency_key")


def adopt_about(keys: Iterable[SubjectKey], tenant: str) -> None:
    """Adopt the messages about these subjects, which an adopted row has."""
    for key in keys:
        if key.subject_id is not None:
            same_database = Q(subject_db=key.subject_db) if key.subject_db else Q()
            _adopt(Q(same_database, subject_id=key.subject_id, subject_type=key.subject_type), tenant)


def adopt_keys_on(token: str, tenant: str) -> None:
    """Adopt the messages that have left an idempotency key on a token which the tenant has taken over."""
    _adopt(Q(token=token, idempotency_key__isnull=False), tenant)


def _adopt(condition: Q, tenant: str) -> None:
    links = SubjectLink.objects.filter(condition, run=None, webhook_id=None)
    named = links.alias(of_token=tenant_in("token"), of_topic=tenant_in("topic"))
    has_no_tenant = Q(topic=None, of_token__isnull=True) | Q(topic__isnull=False, of_topic__isnull=True)
    old = set(named.filter(has_no_tenant, adopted_by=None).values_list(*_COLUMNS))
    if old:
        new = old - set(links.filter(adopted_by=tenant).values_list(*_COLUMNS))
        copies = (SubjectLink(**dict(zip(_COLUMNS, each, strict=True)), adopted_by=tenant) for each in new)
        SubjectLink.objects.bulk_create(copies, batch_size=200)
