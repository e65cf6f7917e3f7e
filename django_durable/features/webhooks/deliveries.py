"""What minted hooks and endpoints share: who sent a request, which delivery it is, and the answer."""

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
    """Refuse the request unless that verifier accepts it. Returns its way to read a delivery's id, if it has one."""
    try:
        verifier = conf.verifier(name)
    except ConfigError as error:
        # This site's fault, so the provider should try again.
        logger.error("A callback was turned away: %s", error)
        raise Refusal(503, "unavailable", "The callback cannot be verified now. Send it again later.") from None
    try:
        verdict = verifier(request)
    except Exception as error:
        verdict = error
    # Only True: an error response or a coroutine is truthy too.
    if verdict is not True:
        reason = verifiers.reason_for(verifier, request)
        how = reason if verdict is False else f"It gave {type(verdict).__name__}, and only True accepts."
        logger.warning("Verifier %r refused a callback. %s", name, how)
        raise Refusal(401, "unverified", f"The callback could not be verified. {reason}")
    return getattr(verifier, "delivery_id", None)


def id_of(reader: IdReader | None, request: HttpRequest, event: Any) -> str | None:
    try:
        found = reader(request, event) if reader else None
    except (AttributeError, LookupError, TypeError):
        logger.warning("A callback's delivery id could not be read.", exc_info=True)
        return None
    # The text of None, or of any object, would be one id for every delivery, or a new one for every copy.
    if isinstance(found, bool) or not isinstance(found, str | int | UUID):
        return None
    return str(found).strip() or None


def id_in_headers(request: HttpRequest) -> str | None:
    return next(filter(None, map(request.headers.get, _ID_HEADERS)), None)


def answer(*, is_repeat: bool) -> JsonResponse:
    return JsonResponse({"duplicate": is_repeat}, status=200 if is_repeat else 202)
