"""Minting and revoking webhooks, turning their callbacks into signals, and remembering endpoints' deliveries."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Literal

from django.db import transaction

from django_durable import bounds, db, instants
from django_durable.features.webhooks.models import Delivery, Webhook, hash_of
from django_durable.names import digest
from django_durable.runs import subject_model
from django_durable.signals import signal_sql
from django_durable.signals.models import BufferedSignal, SignalReceipt
from django_durable.signals.sending import send

Receipt = Literal["accepted", "repeat", "gone", "full"]

_REPEAT_WINDOW = instants.span(timedelta(days=1))


def mint(hook: Webhook, signal_token: str, now: int, span: int | None = None) -> None:
    """Save a new webhook whose callbacks go to `signal_token`. It expires `span` after `now`, or never."""
    hook.signal_token = signal_token
    hook.unwraps_forms = True
    hook.created_at = instants.to_datetime(now)
    hook.expires_at = None if span is None else instants.to_datetime(now + span)
    hook.save()


def show_on_run_page(hook: Webhook, run_id: str) -> None:
    """List the webhook on this run's page, whatever the run goes on to wait for."""
    Webhook.unscoped.filter(pk=hook.pk).update(minted_from=run_id)


def revoke(token: str) -> bool:
    """Revoke the webhook with this secret. Return False if it is unknown or was revoked already."""
    with db.transaction():
        return bool(Webhook.objects.filter(token=token, revoked_at=None).update(revoked_at=db.now()))


def add_missing_hashes() -> None:
    """Give each webhook that was stored before format 3 its hash, so that its secret can be encrypted."""
    unhashed = Webhook.unscoped.filter(token_hash=None).order_by("pk").values_list("pk", "token")
    after = 0
    while batch := list(unhashed.filter(pk__gt=after)[:500]):
        for pk, token in batch:
            Webhook.unscoped.filter(pk=pk).update(token_hash=hash_of(token))
        after = batch[-1][0]


def receive(hook: Webhook, text: str, keys: Sequence[str], query: str) -> Receipt:
    """Send a callback as a signal, unless it is a repeat or the webhook is closed or full.

    A repeat is recognised by any of its idempotency `keys`. With none, a webhook that has `dedupe` recognises it by
    having the same body and query string as the last callback.
    """
    # Digest the parsed body, because a multipart sender may choose a new boundary when it retries.
    body_digest = digest(text, query) if query else digest(text)
    with db.transaction():
        # Lock the webhook, so that of two copies that arrive at once, the second sees the first.
        locked = Webhook.unscoped.with_run().select_for_update(of=["self"]).filter(pk=hook.pk).first()
        if not locked:
            # The webhook's run was restarted, pruned or forgotten after the caller found the webhook.
            return "gone"
        hook = locked
        now = db.now()
        # Check for a repeat before checking the status: the first copy may have ended the run, and the provider only
        # wants to know that the callback arrived.
        is_repeat = any(_was_sent(hook, key) for key in keys) if keys else _was_last(hook, body_digest, now)
        if is_repeat:
            return "repeat"
        if hook.status_at(now) != "open":
            return "gone"
        if _is_full(hook.signal_token):
            return "full"
        about = [] if hook.run_id else subject_model.linked_subjects(webhook_id=hook.pk)
        send(hook.signal_token, text, keys[0] if keys else None, about, owner=hook.run_id, addressee=hook.run_id)
        for key in keys[1:]:
            signal_sql.keep_receipt(token=hook.signal_token, key=key)
        Webhook.unscoped.filter(pk=hook.pk).update(last_called_at=now, last_body_digest=body_digest)
    return "accepted"


def _is_full(token: str) -> bool:
    """Return whether as many signals are buffered on the token as a webhook may leave unread."""
    buffered = BufferedSignal.unscoped.filter(token=token).order_by("id").values("id")
    return buffered[bounds.UNREAD_CALLBACKS - 1 :].exists()


def deliver_once(keys: Sequence[str], deliver: Callable[[], None]) -> bool:
    """Call `deliver` in the transaction that stores the keys. Return False, with no call, if one is stored already."""
    with db.transaction():
        for key in keys:
            # A second copy waits at this insert for the first, and takes its place if that rolls back.
            delivery, is_new = Delivery.objects.get_or_create(key=key, defaults={"received_at": db.now()})
            if not is_new:
                # A repeat under a new id must not use up that id.
                transaction.set_rollback(True, using=db.alias())
                return False
        deliver()
        # This query raises if `deliver` hid a database error. Otherwise the commit would roll back unnoticed, and the
        # sender would get a 202.
        delivery.refresh_from_db()
    return True


def was_delivered_before_tenancy(keys: Sequence[str], tenant: str | None) -> bool:
    """Return whether a delivery with one of these keys was handled before TENANCY was set, and may be the tenant's."""
    if not Delivery.objects.filter(key__in=keys).exists():
        return False
    # Once adoption is done, a tenant that it gave nothing is a new one, whose provider may use the same ids.
    is_done = Delivery.objects.filter(key=_adoption_key(None)).exists()
    return not is_done or Delivery.objects.filter(key=_adoption_key(tenant)).exists()


def note_adoption(tenant: str | None) -> None:
    """Note that the tenant has adopted rows or, with None, that adoption is done.

    The note is stored as a delivery, so that it is pruned no sooner than the deliveries that it is about.
    """
    key = _adoption_key(tenant)
    if Delivery.objects.exists() and not Delivery.objects.filter(key=key).exists():
        Delivery.objects.bulk_create([Delivery(key=key, received_at=db.now())], ignore_conflicts=True)


def _adoption_key(tenant: str | None) -> str:
    return digest("adoption", tenant or "")


def _was_sent(hook: Webhook, key: str) -> bool:
    """Return whether a signal with this idempotency key has been sent on the webhook's token."""
    same = {"token": hook.signal_token, "idempotency_key": key}
    # Check the buffer and then the receipts. A signal moves in that order, so one that is being taken is not missed.
    return BufferedSignal.unscoped.filter(**same).exists() or SignalReceipt.unscoped.filter(**same).exists()


def _was_last(hook: Webhook, body_digest: str, now: int) -> bool:
    """Return whether the webhook ignores repeated bodies, and its last callback, within a day, had this digest."""
    if not (hook.dedupe and hook.last_called_at and hook.last_body_digest == body_digest):
        return False
    return now - instants.from_datetime(hook.last_called_at) < _REPEAT_WINDOW
