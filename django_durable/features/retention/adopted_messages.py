"""Erases the copies that adoption made of a signal or a broadcast from before TENANCY.

Each tenant that adopted such a message has a link to it, with `adopted_by` set. No index leads to the copies, so they
are searched for in batches.
"""

from collections.abc import Sequence

from django.db.models import Model

from django_durable import tenancy, tenant_names
from django_durable.features.broadcasts.tokens import SUBSCRIBER_PREFIX, TOPIC_PREFIX, topic_in
from django_durable.runs import subjects
from django_durable.runs.batches import batches
from django_durable.runs.subject_model import SubjectLink
from django_durable.signals.models import BufferedSignal, SignalReceipt

Message = tuple[str | None, int | None, str | None]


def message_of(link: SubjectLink) -> Message:
    """Return what all links to one message have in common."""
    return link.token, link.signal_id, link.idempotency_key


def held_by_other_tenants(subject: Model) -> set[Message]:
    """Return the messages about the subject that a tenant outside the caller's scope has adopted."""
    links = SubjectLink.objects.filter(subjects.about(subject), adopted_by__isnull=False)
    return {message_of(each) for each in links if not tenancy.is_visible(each.adopted_by)}


def all_links_to(adopted: Sequence[SubjectLink], subject: Model) -> list[SubjectLink]:
    """Return every link from the subject to these messages, whoever it belongs to."""
    if not adopted:
        return []
    messages = set(map(message_of, adopted))
    links = SubjectLink.objects.filter(subjects.about(subject), run=None, webhook_id=None)
    return [each for each in links if message_of(each) in messages]


def delete_subscribers_copies(adopted: Sequence[SubjectLink]) -> None:
    """Delete the unread copies of the broadcasts. An adopted subscriber no longer has the broadcast's topic."""
    for places in batches([each.signal_id for each in adopted if each.topic is not None]):
        BufferedSignal.unscoped.filter(token__startswith=SUBSCRIBER_PREFIX, place__in=places).delete()


def delete_idempotency_keys(adopted: Sequence[SubjectLink]) -> None:
    """Delete the messages' idempotency keys. A copy has the original's time, and its token with a tenant added."""
    for batch in batches([each for each in adopted if each.idempotency_key is not None]):
        linked = {(each.token, each.idempotency_key) for each in batch}
        receipts = list(SignalReceipt.unscoped.filter(idempotency_key__in=[each.idempotency_key for each in batch]))
        originals = {_without_tenant(each) for each in receipts if (each.token, each.idempotency_key) in linked}
        for pks in batches([each.pk for each in receipts if _without_tenant(each) in originals]):
            SignalReceipt.unscoped.filter(pk__in=pks).delete()


def _without_tenant(receipt: SignalReceipt) -> tuple[object, ...]:
    """Return what a stored idempotency key has in common with its copies."""
    name = topic_in(receipt.token) if receipt.token.startswith(TOPIC_PREFIX) else receipt.token
    return tenant_names.local(name), receipt.idempotency_key, receipt.created_at
