"""Minting and revoking webhooks, and turning their callbacks into signals."""

from datetime import timedelta
from typing import Any

from django_durable import conf, db, instants
from django_durable.durations import Duration, timeout_span
from django_durable.engine.signals import send
from django_durable.models import Webhook
from django_durable.names import check_name, check_token, digest
from django_durable.payloads import UNTYPED

_REPEAT_WINDOW = instants.span(timedelta(days=1))


@db.needs_tables
def mint_webhook(
    token: str, *, expires: Duration | None = None, verifier: str | None = None, dedupe: bool = True
) -> Webhook:
    """Give an ordinary token a secret `.url`, on which each POST becomes a signal."""
    if verifier is not None:
        conf.verifier(verifier)
    span, now = timeout_span(expires), db.now()
    hook = Webhook(
        signal_token=check_token(token),
        verifier=verifier or "",
        dedupe=dedupe,
        created_at=instants.to_datetime(now),
        expires_at=None if span is None else instants.to_datetime(now + span),
    )
    with db.transaction():
        hook.save()
    return hook


@db.needs_tables
def revoke_webhook(token: str) -> bool:
    """Make the URL with this secret `hook.token` answer 410. False if it is unknown or was revoked already."""
    hooks = Webhook.objects.filter(token=check_name(token, "webhook's token"), revoked_at=None)
    with db.transaction():
        return bool(hooks.update(revoked_at=db.now()))


def receive(hook: Webhook, payload: Any, delivery_id: str | None) -> bool:
    """Send a verified callback on as a signal. False if it is a repeat."""
    text = UNTYPED.encode(payload, "The callback's body")
    # Of the parsed body: a multipart sender may draw a new boundary when it retries.
    body = digest(text)
    with db.transaction():
        # Callbacks on one hook take turns, so that two copies arriving at once still see each other.
        hook = Webhook.objects.select_for_update().get(pk=hook.pk)
        now = db.now()
        recent = hook.last_called_at and now - instants.from_datetime(hook.last_called_at) < _REPEAT_WINDOW
        if not delivery_id and hook.dedupe and recent and hook.last_body_digest == body:
            return False
        key = f"webhook:{digest(hook.token, delivery_id)}" if delivery_id else None
        if send(hook.signal_token, text, key, owner=hook.run_id).duplicate:
            return False
        Webhook.objects.filter(pk=hook.pk).update(last_called_at=now, last_body_digest=body)
    return True
