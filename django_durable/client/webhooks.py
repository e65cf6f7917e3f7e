"""Minting and revoking webhooks, and turning their callbacks into signals."""

from datetime import timedelta
from typing import Any, Literal

from django_durable import conf, db, instants
from django_durable.durations import Duration, timeout_span
from django_durable.engine.signals import send
from django_durable.errors import ConfigError
from django_durable.models import BufferedSignal, SignalReceipt, Webhook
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
    if not isinstance(dedupe, bool):
        raise ConfigError(f"dedupe={dedupe!r} is not a boolean. Use True or False.")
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


def receive(hook: Webhook, payload: Any, delivery_id: str | None) -> Literal["accepted", "repeat", "gone"]:
    """Send a verified callback on as a signal."""
    text = UNTYPED.encode(payload, "The callback's body")
    # Of the parsed body: a multipart sender may draw a new boundary when it retries.
    body = digest(text)
    key = f"webhook:{digest(hook.token, delivery_id)}" if delivery_id else None
    with db.transaction():
        # Callbacks on one hook take turns, so that two copies arriving at once still see each other.
        hook = Webhook.objects.with_run().select_for_update(of=["self"]).get(pk=hook.pk)
        now = db.now()
        # Before the look at the run: the first copy may have ended it, and the provider only wants to know it arrived.
        if _was_sent(hook, key) if key else _was_last(hook, body, now):
            return "repeat"
        if hook.status_at(now) != "open":
            return "gone"
        send(hook.signal_token, text, key, owner=hook.run_id)
        Webhook.objects.filter(pk=hook.pk).update(last_called_at=now, last_body_digest=body)
    return "accepted"


def _was_sent(hook: Webhook, key: str) -> bool:
    same = {"token": hook.signal_token, "idempotency_key": key}
    # In the order in which a signal moves, so that one which is being taken is not missed.
    return BufferedSignal.objects.filter(**same).exists() or SignalReceipt.objects.filter(**same).exists()


def _was_last(hook: Webhook, body: str, now: int) -> bool:
    if not (hook.dedupe and hook.last_called_at and hook.last_body_digest == body):
        return False
    return now - instants.from_datetime(hook.last_called_at) < _REPEAT_WINDOW
