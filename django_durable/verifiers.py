"""Verifiers for DURABLE["WEBHOOK_VERIFIERS"]. This module can be imported from settings."""

import base64
import hmac
import json
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from standardwebhooks.webhooks import Webhook, WebhookVerificationError

from django_durable import bounds
from django_durable.errors import ConfigError

if TYPE_CHECKING:
    from django.http import HttpRequest

__all__ = ["GitHub", "StandardWebhooks", "Stripe"]

_MISMATCH = "Its signature does not match its body. Check the secret."


class Provider:
    """The base class for verifying one provider's signatures.

    Pass both the old and the new secret while rotating them. A request that is signed with either is accepted.
    """

    _BAD_SECRET_MESSAGE: str

    def __init__(self, secret: str, *more: str) -> None:
        try:
            self._keys = [self._signing_key(each.strip()) for each in (secret, *more)]
        except (AttributeError, TypeError, ValueError):
            self._keys = []
        if not self._keys or not all(self._keys):
            raise ConfigError(self._BAD_SECRET_MESSAGE)

    def __call__(self, request: "HttpRequest") -> bool:
        return self._rejection_reason(request) is None

    def _signing_key(self, secret: str) -> bytes:
        """Return the key for a secret. If the secret is malformed, return empty bytes or raise."""
        raise NotImplementedError

    def _rejection_reason(self, request: "HttpRequest") -> str | None:
        """Return why the request is rejected, or None if its signature is valid."""
        raise NotImplementedError

    def _check_hmac(self, message: bytes, signatures: Iterable[str], prefix: str = "") -> str | None:
        """Return None if any signature is the message's HMAC-SHA256 under any key. Otherwise return the reason."""
        expected = [(prefix + hmac.new(key, message, "sha256").hexdigest()).encode() for key in self._keys]
        given = [each.encode(errors="replace") for each in signatures]
        is_valid = any(hmac.compare_digest(ours, theirs) for ours in expected for theirs in given)
        return None if is_valid else _MISMATCH


class StandardWebhooks(Provider):
    """Accepts a request that was signed in the last five minutes, under the `webhook-` or the `svix-` headers."""

    _BAD_SECRET_MESSAGE = 'A Standard Webhooks secret is "whsec_" and base64. Copy it from the provider.'

    def delivery_id(self, request: "HttpRequest", event: Any) -> str:
        return self._headers(request)["webhook-id"]

    def _signing_key(self, secret: str | bytes) -> bytes:
        if isinstance(secret, bytes):
            return secret
        # Decode strictly. A lenient decoder drops what is not base64, and so would turn any mistake into a key.
        text = secret.removeprefix("whsec_").rstrip("=")
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)

    def _headers(self, request: "HttpRequest") -> dict[str, str]:
        """Return the id, timestamp and signature headers under their `webhook-` names."""
        # Take all three from one family of headers. Otherwise an unsigned id could be sent beside a signed one.
        family = "webhook" if request.headers.get("Webhook-Signature") else "svix"
        names = ("id", "timestamp", "signature")
        return {f"webhook-{name}": request.headers.get(f"{family}-{name}", "") for name in names}

    def _rejection_reason(self, request: "HttpRequest") -> str | None:
        headers = self._headers(request)
        if not all(headers.values()):
            return "It is not signed. Send webhook-id, webhook-timestamp and webhook-signature, or the svix- headers."
        for key in self._keys:
            with suppress(WebhookVerificationError, ValueError):
                Webhook(key).verify(request.body, headers, json_parse=False)
                return None
        return _check_timestamp(headers["webhook-timestamp"]) or _MISMATCH


class Stripe(Provider):
    """Accepts a request whose `Stripe-Signature` was made in the last five minutes."""

    _BAD_SECRET_MESSAGE = (
        'A Stripe signing secret starts with "whsec_", and is not an API key. Copy it from the endpoint.'
    )

    def delivery_id(self, request: "HttpRequest", event: Any) -> Any:
        """Return the event's id, which stays the same when Stripe signs the event again."""
        with suppress(KeyError, RecursionError, TypeError, ValueError):
            data = event if isinstance(event, dict) else json.loads(getattr(event, "body", event))
            return data["id"]
        return None

    def _signing_key(self, secret: str) -> bytes:
        return secret.encode() if re.fullmatch(r"whsec_[\w+/=-]+", secret, re.ASCII) else b""

    def _rejection_reason(self, request: "HttpRequest") -> str | None:
        items = [each.strip().partition("=") for each in request.headers.get("Stripe-Signature", "").split(",")]
        timestamps = [value for name, _, value in items if name == "t"]
        signatures = [value for name, _, value in items if name == "v1"]
        if not (timestamps and signatures):
            return "It is not signed. Send Stripe-Signature, with t= and v1=."
        return _check_timestamp(timestamps[0]) or self._check_hmac(
            f"{timestamps[0]}.".encode() + request.body, signatures
        )


class GitHub(Provider):
    """Accepts a request by its `X-Hub-Signature-256`. GitHub signs the body alone, so no request is ever stale."""

    _BAD_SECRET_MESSAGE = "A GitHub secret is text, and not empty. Give the one that is in the webhook's settings."

    def delivery_id(self, request: "HttpRequest", event: Any) -> str | None:
        return request.headers.get("X-GitHub-Delivery")

    def _signing_key(self, secret: str) -> bytes:
        return secret.encode()

    def _rejection_reason(self, request: "HttpRequest") -> str | None:
        signature = request.headers.get("X-Hub-Signature-256")
        if not signature:
            return "It is not signed. Give the webhook a secret, so that GitHub sends X-Hub-Signature-256."
        return self._check_hmac(request.body, [signature], "sha256=")


def _check_timestamp(timestamp: str) -> str | None:
    """Return why a signature's timestamp is rejected, or None if it is close enough to now."""
    if not re.fullmatch("[0-9]{1,20}", timestamp):
        return "Its timestamp is not a number. Send the seconds since 1970."
    if abs(time.time() - int(timestamp)) > bounds.SIGNATURE_SECONDS:
        return f"Its timestamp is over {bounds.SIGNATURE_SECONDS} seconds from now. Sign it anew, and check the clocks."
    return None


def reason_for(verifier: object, request: "HttpRequest") -> str:
    """Return why the verifier rejected the request, as a message for the sender."""
    reason = verifier._rejection_reason(request) if isinstance(verifier, Provider) else None
    return reason or "Check its signature and the secret."
