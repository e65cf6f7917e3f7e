"""What minted webhooks and endpoints share: verifying a request, reading its delivery id, and the response."""

from collections.abc import Callable
from typing import Any
from uuid import UUID

from django.http import HttpRequest, JsonResponse

from django_durable import conf, verifiers
from django_durable.errors import ConfigError
from django_durable.log import logger
from django_durable.presentation.http.routing import Refusal

IdReader = Callable[[HttpRequest, Any], object]

_ID_HEADERS = ("Webhook-Id", "Svix-Id", "X-GitHub-Delivery", "Idempotency-Key")


def verify(name: str, request: HttpRequest) -> IdReader | None:
    """Raise Refusal unless the named verifier accepts the request. Return the verifier's id reader, if it has one."""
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
    return getattr(verifier, "delivery_id", None)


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
