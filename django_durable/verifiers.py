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
    """A provider's way to sign. Give two secrets while one replaces the other."""

    _SECRET_FORM: str

    def __init__(self, secret: str, *more: str) -> None:
        try:
            self._keys = [self._key(each.strip()) for each in (secret, *more)]
        except (AttributeError, TypeError, ValueError):
            self._keys = []
        if not self._keys or not all(self._keys):
            raise ConfigError(self._SECRET_FORM)

    def __call__(self, request: "HttpRequest") -> bool:
        return self._objection(request) is None

    def _key(self, secret: str) -> bytes:
        """Empty, or an error, if the secret has the wrong form."""
        raise NotImplementedError

    def _objection(self, request: "HttpRequest") -> str | None:
        raise NotImplementedError

    def _check_hmac(self, message: bytes, signatures: Iterable[str], prefix: str = "") -> str | None:
        right = [(prefix + hmac.new(key, message, "sha256").hexdigest()).encode() for key in self._keys]
        given = [each.encode(errors="replace") for each in signatures]
        return None if any(hmac.compare_digest(one, other) for one in right for other in given) else _MISMATCH


class StandardWebhooks(Provider):
    """Accepts a request that was signed in the last five minutes, under the `webhook-` or the `svix-` headers."""

    _SECRET_FORM = 'A Standard Webhooks secret is "whsec_" and base64. Copy it from the provider.'

    def delivery_id(self, request: "HttpRequest", event: Any) -> str:
        return self._headers(request)["webhook-id"]

    def _key(self, secret: str | bytes) -> bytes:
        if isinstance(secret, bytes):
            return secret
        # A lenient decoder drops what is not base64, and makes a key out of any mistake.
        text = secret.removeprefix("whsec_").rstrip("=")
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)

    def _headers(self, request: "HttpRequest") -> dict[str, str]:
        # All from one family, or an id that nobody signed could be put beside a signed one.
        family = "webhook" if request.headers.get("Webhook-Signature") else "svix"
        names = ("id", "timestamp", "signature")
        return {f"webhook-{name}": request.headers.get(f"{family}-{name}", "") for name in names}

    def _objection(self, request: "HttpRequest") -> str | None:
        headers = self._headers(request)
        if not all(headers.values()):
            return "It is not signed. Send webhook-id, webhook-timestamp and webhook-signature, or the svix- headers."
        for key in self._keys:
            with suppress(WebhookVerificationError, ValueError):
                Webhook(key).verify(request.body, headers, json_parse=False)
                return None
        return _staleness(headers["webhook-timestamp"]) or _MISMATCH


class Stripe(Provider):
    """Accepts a request whose `Stripe-Signature` was made in the last five minutes."""

    _SECRET_FORM = 'A Stripe signing secret starts with "whsec_", and is not an API key. Copy it from the endpoint.'

    def delivery_id(self, request: "HttpRequest", event: Any) -> Any:
        """The event's id, which stays the same when Stripe signs it anew."""
        with suppress(KeyError, RecursionError, TypeError, ValueError):
            return (event if isinstance(event, dict) else json.loads(getattr(event, "body", event)))["id"]
        return None

    def _key(self, secret: str) -> bytes:
        return secret.encode() if re.fullmatch(r"whsec_[\w+/=-]+", secret, re.ASCII) else b""

    def _objection(self, request: "HttpRequest") -> str | None:
        items = [each.strip().partition("=") for each in request.headers.get("Stripe-Signature", "").split(",")]
        stamps, signatures = ([value for name, _, value in items if name == wanted] for wanted in ("t", "v1"))
        if not (stamps and signatures):
            return "It is not signed. Send Stripe-Signature, with t= and v1=."
        return _staleness(stamps[0]) or self._check_hmac(f"{stamps[0]}.".encode() + request.body, signatures)


class GitHub(Provider):
    """Accepts a request by its `X-Hub-Signature-256`. GitHub signs the body alone, so no request is ever stale."""

    _SECRET_FORM = "A GitHub secret is text, and not empty. Give the one that is in the webhook's settings."

    def delivery_id(self, request: "HttpRequest", event: Any) -> str | None:
        return request.headers.get("X-GitHub-Delivery")

    def _key(self, secret: str) -> bytes:
        return secret.encode()

    def _objection(self, request: "HttpRequest") -> str | None:
        if not (signature := request.headers.get("X-Hub-Signature-256")):
            return "It is not signed. Give the webhook a secret, so that GitHub sends X-Hub-Signature-256."
        return self._check_hmac(request.body, [signature], "sha256=")


def _staleness(stamp: str) -> str | None:
    if not re.fullmatch("[0-9]{1,20}", stamp):
        return "Its timestamp is not a number. Send the seconds since 1970."
    if abs(time.time() - int(stamp)) > bounds.SIGNATURE_SECONDS:
        return f"Its timestamp is over {bounds.SIGNATURE_SECONDS} seconds from now. Sign it anew, and check the clocks."
    return None


def reason_for(verifier: object, request: "HttpRequest") -> str:
    """Why a verifier refused, in words for the sender."""
    known = verifier._objection(request) if isinstance(verifier, Provider) else None
    return known or "Check its signature and the secret."
