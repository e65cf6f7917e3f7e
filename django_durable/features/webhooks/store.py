"""Minting and revoking webhooks, turning their callbacks into signals, and remembering endpoints' deliveries."""

from collections.abc import Callable
from datetime import timedelta
from typing import Literal

from django_durable import db, instants
from django_durable.features.webhooks.models import Delivery, Webhook
from django_durable.names import digest
from django_durable.signals.models import BufferedSignal, SignalReceipt
from django_durable.signals.sending import send

_REPEAT_WINDOW = instants.span(timedelta(days=1))


def mint(hook: Webhook, signal_token: str, now: int, span: int | None = None) -> None:
    hook.signal_token = signal_token
    hook.created_at = instants.to_datetime(now)
    hook.expires_at = None if span is None else instants.to_datetime(now + span)
    hook.save()


def list_with(hook: Webhook, run_id: str) -> None:
    """Keep a hook on that run's page, whatever the run goes on to wait for."""
    Webhook.objects.filter(pk=hook.pk).update(minted_from=run_id)


def revoke(token: str) -> bool:
    with db.transaction():
        return bool(Webhook.objects.filter(token=token, revoked_at=None).update(revoked_at=db.now()))


def receive(hook: Webhook, text: str, key: str | None, query: str) -> Literal["accepted", "repeat", "gone"]:
    # Of the parsed body: a multipart sender may draw a new boundary when it retries.
    body = digest(text, query) if query else digest(text)
    with db.transaction():
        # Callbacks on one hook take turns, so that two copies arriving at once still see each other.
        if not (locked := Webhook.objects.with_run().select_for_update(of=["self"]).filter(pk=hook.pk).first()):
            # Its run was restarted, pruned or forgotten since the hook was found.
            return "gone"
        hook, now = locked, db.now()
        # Before the look at the run: the first copy may have ended it, and the provider only wants to know it arrived.
        if _was_sent(hook, key) if key else _was_last(hook, body, now):
            return "repeat"
        if hook.status_at(now) != "open":
            return "gone"
        send(hook.signal_token, text, key, owner=hook.run_id)
        Webhook.objects.filter(pk=hook.pk).update(last_called_at=now, last_body_digest=body)
    return "accepted"


def deliver_once(key: str, deliver: Callable[[], None]) -> bool:
    """Call `deliver` in the transaction that remembers `key`. False, with no call, if the key is known."""
    with db.transaction():
        # A second copy waits at this insert for the first, and takes its place if that rolls back.
        delivery, is_new = Delivery.objects.get_or_create(key=key, defaults={"received_at": db.now()})
        if is_new:
            deliver()
            # This raises if `deliver` hid a database error. The commit would roll back unnoticed, under a 202.
            delivery.refresh_from_db()
    return is_new


def _was_sent(hook: Webhook, key: str) -> bool:
    same = {"token": hook.signal_token, "idempotency_key": key}
    # In the order in which a signal moves, so that one which is being taken is not missed.
    return BufferedSignal.objects.filter(**same).exists() or SignalReceipt.objects.filter(**same).exists()


def _was_last(hook: Webhook, body: str, now: int) -> bool:
    if not (hook.dedupe and hook.last_called_at and hook.last_body_digest == body):
        return False
    return now - instants.from_datetime(hook.last_called_at) < _REPEAT_WINDOW
