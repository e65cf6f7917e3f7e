"""What minted webhooks and endpoints share: verifying a request, reading its delivery id, and the response."""

import hashlib
from collections.abc import Callable
from typing import Any
from uuid import UUID

from django.http import HttpRequest, JsonResponse

from django_durable import conf, verifiers
from django_durable.errors import ConfigError
from django_durable.log import logger
from django_durable.payloads import parse_json
from django_durable.presentation.http.routing import Refusal

IdReader = Callable[[HttpRequest, Any], object]

_ID_HEADERS = ("Webhook-Id", "Svix-Id", "X-GitHub-Delivery", "Idempotency-Key")
_GITHUB_HEADERS = ("X-GitHub-Event", "X-GitHub-Delivery", "X-Hub-Signature-256")


def verify(name: str, request: HttpRequest) -> object:
    """Raise Refusal unless the named verifier accepts the request. Return the verifier."""
    try:
        verifier = conf.verifier(name)
    except ConfigError as error:
        # The fault is in this site's settings, so the provider should try again.
        logger.error("A callback was turned away: %s", error)
        raise Refusal(503, "unavailable", "The callback cannot be verified now. Send it again later.") from None
    try:
        verdict = verifier(request)
    except Exception as error:
        verdict = error
    # Only True accepts, because an error response or a coroutine is truthy too.
    if verdict is not True:
        reason = verifiers.reason_for(verifier, request)
        how = reason if verdict is False else f"It gave {type(verdict).__name__}, and only True accepts."
        logger.warning("Verifier %r refused a callback. %s", name, how)
        raise Refusal(401, "unverified", f"The callback could not be verified. {reason}")
    return verifier


def reader_of(verifier: object) -> IdReader | None:
    """Return the function with which the verifier reads a delivery id, if it has one."""
    return getattr(verifier, "delivery_id", None)


def signed_ids(verifier: object, request: HttpRequest) -> list[str]:
    """Return a further id for a delivery whose own id is not signed, and so could be changed by whoever captured it."""
    return [f"body:{hashlib.sha256(request.body).hexdigest()}"] if isinstance(verifier, verifiers.GitHub) else []


def unwrapped(request: HttpRequest, event: Any) -> Any:
    """Return the JSON in a form that GitHub has posted, as it does by default. Return any other event unchanged."""
    is_from_github = any(name in request.headers for name in _GITHUB_HEADERS)
    is_form = request.content_type == "application/x-www-form-urlencoded"
    payload = event.get("payload") if isinstance(event, dict) and len(event) == 1 else None
    if is_from_github and is_form and isinstance(payload, str):
        return parse_json(payload, 'The form field "payload"')
    return event


def id_of(reader: IdReader | None, request: HttpRequest, event: Any) -> str | None:
    """Return the delivery id that `reader` finds, or None if there is no usable id."""
    try:
        found = reader(request, event) if reader else None
    except (AttributeError, LookupError, TypeError):
        logger.warning("A callback's delivery id could not be read.", exc_info=True)
        return None
    # As text, None or an arbitrary object would give all deliveries one id, or each copy of a delivery a new id.
    if isinstance(found, bool) or not isinstance(found, str | int | UUID):
        return None
    return str(found).strip() or None


def id_in_headers(request: HttpRequest) -> str | None:
    """Return the delivery id from the first of the well-known headers that has one."""
    return next(filter(None, map(request.headers.get, _ID_HEADERS)), None)


def answer(*, is_repeat: bool) -> JsonResponse:
    """Return the response to a callback: 202 for a new delivery, and 200 for a repeat."""
    return JsonResponse({"duplicate": is_repeat}, status=200 if is_repeat else 202)
