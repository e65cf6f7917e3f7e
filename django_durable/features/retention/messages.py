"""Deletes the signals, broadcasts, webhooks and idempotency keys that go with a subject or with its runs."""

import json
from collections.abc import Sequence
from typing import Any

from django.db.models import Exists, F, Model, OuterRef, Q, QuerySet, Value
from django.db.models.functions import Coalesce, NullIf

from django_durable import tenancy, tenant_names
from django_durable.db.columns import PREFIX
from django_durable.db.fields import raw_text
from django_durable.db.scoping import in_scope, tenant_in
from django_durable.features.broadcasts import statements as broadcast_statements
from django_durable.features.broadcasts.models import Broadcast, Subscriber
from django_durable.features.repairs.models import SetAside
from django_durable.features.retention import adopted_messages
from django_durable.features.webhooks.models import Webhook
from django_durable.names import ENGINE_PREFIX
from django_durable.runs import subjects
from django_durable.runs.batches import batches
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.past_tokens import WAITS, PastToken, tokens_in
from django_durable.runs.run_model import Run
from django_durable.runs.subject_model import SubjectLink
from django_durable.signals.models import BufferedSignal, SignalReceipt, SignalWaiter


def links_in_scope() -> QuerySet[SubjectLink]:
    """Return the links of signals, broadcasts and webhooks that are in the caller's scope."""
    links = SubjectLink.objects.filter(run=None)
    if tenancy.get() is None:
        return links
    by_topic = Q(in_scope(tenant_in("topic")), topic__isnull=False)
    by_name = Q(by_topic | Q(in_scope(tenant_in("token"))), adopted_by=None)
    by_adoption = Q(in_scope(F("adopted_by")), adopted_by__isnull=False)
    return links.filter(by_name | by_adoption)


def tenants_have_any(subject: Model) -> bool:
    """Return whether any tenant has a signal, a broadcast or a webhook about the subject."""
    links = SubjectLink.objects.filter(subjects.about(subject), run=None)
    # A broadcast's token names no tenant, and its topic does.
    tenant = Coalesce("adopted_by", tenant_in("topic"), NullIf(tenant_in("token"), Value("")))
    return links.alias(tenant=tenant).filter(tenant__isnull=False).exists()


def webhooks_about(subject: Model) -> QuerySet[Webhook]:
    return Webhook.unscoped.filter(pk__in=links_in_scope().filter(subjects.about(subject)).values("webhook_id"))


def forget_subject(subject: Model) -> None:
    """Delete the webhooks, the unread signals and the broadcasts that were given this subject."""
    # A callback holds its webhook's row, so none is stored after this.
    webhooks_about(subject).delete()
    links = list(links_in_scope().filter(subjects.about(subject)).order_by("topic"))
    # A message from before TENANCY stays until the last tenant that adopted it has forgotten it.
    kept = adopted_messages.held_by_other_tenants(subject)
    own = [each for each in links if adopted_messages.message_of(each) not in kept]
    adopted = [each for each in own if each.adopted_by is not None]
    adopted_messages.delete_idempotency_keys(adopted)
    for each in own:
        if each.topic is not None:
            _forget_broadcast(each)
        if each.signal_id is not None:
            BufferedSignal.unscoped.filter(pk=each.signal_id, token=each.token).delete()
        if each.idempotency_key is not None:
            SignalReceipt.unscoped.filter(token=each.token, idempotency_key=each.idempotency_key).delete()
    adopted_messages.delete_subscribers_copies(adopted)
    links += adopted_messages.all_links_to(adopted, subject)
    for batch in batches([each.pk for each in links]):
        SubjectLink.objects.filter(pk__in=batch).delete()


def _forget_broadcast(link: SubjectLink) -> None:
    """Delete a broadcast from its topic's log, and the copies that subscribers have not read."""
    topic = str(link.topic)
    assert link.signal_id is not None
    # Whoever logs a broadcast holds the topic's lock, and whoever copies one holds its subscriber's row.
    broadcast_statements.lock_topic(topic)
    BufferedSignal.unscoped.filter(pk=link.signal_id, token=link.token).delete()
    subscribers = Subscriber.unscoped.filter(topic=topic)
    list(subscribers.select_for_update().order_by("pk").values_list("pk"))
    Broadcast.unscoped.filter(topic=topic, place=link.signal_id).delete()
    BufferedSignal.unscoped.filter(token__in=subscribers.values("token"), place=link.signal_id).delete()


def forget_tokens(run_ids: Sequence[str]) -> None:
    """Delete the unread signals and the idempotency keys on the tokens that only these runs have waited on."""
    for batch in batches(sorted(_tokens_of(run_ids))):
        signals = BufferedSignal.unscoped.filter(token__in=batch)
        receipts = SignalReceipt.unscoped.filter(token__in=batch)
        in_use = {*signals.values_list("token", flat=True), *receipts.values_list("token", flat=True)}
        own = in_use - _used_by_others(in_use, run_ids)
        # A signal that was accepted for another run, or that is about another subject, is not theirs.
        is_linked = Exists(SubjectLink.objects.filter(token=OuterRef("token"), signal_id=OuterRef("pk")))
        signals.filter(~is_linked, token__in=own, addressee=None).delete()
        _forget_originals(own, run_ids)
        receipts.filter(token__in=own).delete()


def _forget_originals(tokens: set[str], run_ids: Sequence[str]) -> None:
    """Delete the idempotency keys from which adoption copied those on a tenant's tokens, unless a run needs them."""
    copies = {tenant_names.local(each): each for each in tokens if tenant_names.local(each) != each}
    old_tokens = set(SignalReceipt.unscoped.filter(token__in=copies).values_list("token", flat=True))
    for token in old_tokens - _used_by_others(old_tokens, run_ids):
        same = {"idempotency_key": OuterRef("idempotency_key"), "created_at": OuterRef("created_at")}
        was_copied = Exists(SignalReceipt.unscoped.filter(token=copies[token], **same))
        SignalReceipt.unscoped.filter(was_copied, token=token).delete()


def _tokens_of(run_ids: Sequence[str]) -> set[str]:
    """Return the ordinary tokens that the runs have waited on."""
    tokens = {
        *Run.unscoped.filter(pk__in=run_ids).values_list("restart_token", flat=True),
        *SignalWaiter.unscoped.filter(run__in=run_ids).values_list("token", flat=True),
        *PastToken.objects.filter(run__in=run_ids).values_list("token", flat=True),
    }
    for model in (Checkpoint, SetAside):
        tokens.update(tokens_in(model.unscoped.filter(run__in=run_ids)))
    return {each for each in tokens if each and not each.startswith(ENGINE_PREFIX)}


def _used_by_others(tokens: set[str], run_ids: Sequence[str]) -> set[str]:
    """Return those of the tokens that another run waits on, or has waited on."""
    waiters = SignalWaiter.unscoped.filter(token__in=tokens).exclude(run__in=run_ids)
    past = PastToken.objects.filter(token__in=tokens).exclude(run__in=run_ids)
    used = {*waiters.values_list("token", flat=True), *past.values_list("token", flat=True).distinct()}
    rest = tokens - used
    if not rest:
        return used
    # No index leads from a token to its past waits. One would slow every wait, to speed up what is rarely done.
    names = {tenant_names.local(each) for each in rest}
    has_token = Q(token__in=rest) | Q(token=None, name__in=names)
    # A `wait_for_any` lists its tokens in its detail, which the database cannot search if it is encrypted.
    may_list_token = Q(
        Q(raw__startswith=PREFIX), *(Q(raw__contains=json.dumps(each)) for each in rest), _connector=Q.OR
    )
    for model in (Checkpoint, SetAside):
        waits = model.unscoped.filter(kind__in=WAITS).exclude(run__in=run_ids).order_by()
        for token, name, tenant in waits.filter(has_token).values_list("token", "name", "run__tenant").distinct():
            used.add(token or tenant_names.qualify(name, tenant))
        used |= tokens_in(waits.alias(raw=raw_text("detail")).filter(may_list_token, kind="any"))
    return used


def idle_past_tokens(cutoff: int) -> QuerySet[PastToken]:
    """Return the past tokens in scope that were stored by `cutoff`, and have no signal and no idempotency key."""
    same_token = {"token": OuterRef("token")}
    return PastToken.objects.filter(
        in_scope(tenant_in("token")),
        ~Exists(BufferedSignal.unscoped.filter(**same_token)),
        ~Exists(SignalReceipt.unscoped.filter(**same_token)),
        left_at__lte=cutoff,
    )


def stale_links() -> QuerySet[Any]:
    """Return the links whose signal, broadcast, webhook and idempotency key are all gone."""
    same_token = {"token": OuterRef("token")}
    copies = BufferedSignal.unscoped.filter(place=OuterRef("signal_id"))
    return links_in_scope().filter(
        ~Exists(Webhook.unscoped.filter(pk=OuterRef("webhook_id"))),
        ~Exists(BufferedSignal.unscoped.filter(pk=OuterRef("signal_id"), **same_token)),
        ~Exists(Broadcast.unscoped.filter(topic=OuterRef("topic"), place=OuterRef("signal_id"))),
        ~Exists(SignalReceipt.unscoped.filter(idempotency_key=OuterRef("idempotency_key"), **same_token)),
        ~Exists(copies),
    )
