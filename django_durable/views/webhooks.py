"""The routes under `webhooks`."""

from django.http import HttpRequest, JsonResponse

from django_durable import conf, db
from django_durable.client import webhooks
from django_durable.describe import documents
from django_durable.errors import ConfigError
from django_durable.log import logger
from django_durable.models import Webhook
from django_durable.names import could_be_stored
from django_durable.views import access, bodies
from django_durable.views.routing import Refusal


def mint(request: HttpRequest) -> JsonResponse:
    access.require(request, "add_webhook")
    given = bodies.json_object(bodies.json_value(request), "The body", "token", "expires", "verifier", "dedupe")
    hook = webhooks.mint_webhook(**given)
    document = {"token": hook.token, "url": hook.url_for(request), "expires_at": documents.timestamp(hook.expires_at)}
    return JsonResponse(document, status=201)


def revoke(request: HttpRequest, token: str) -> JsonResponse:
    access.require(request, "add_webhook")
    return JsonResponse({"revoked": webhooks.revoke_webhook(_find(token).token)})


def call(request: HttpRequest, token: str) -> JsonResponse:
    hook = _find(token)
    bodies.raw(request)
    if hook.verifier:
        _verify(hook, request)
    outcome = "gone"
    if hook.status_at(db.now()) in ("open", "ended"):
        delivery_id = request.headers.get("Webhook-Id") or request.headers.get("Idempotency-Key")
        outcome = webhooks.receive(hook, bodies.callback_value(request), delivery_id)
    if outcome == "gone":
        raise Refusal(410, "gone", "This webhook has expired or was revoked, or its run has ended. Stop calling it.")
    return JsonResponse({"duplicate": outcome == "repeat"}, status=200 if outcome == "repeat" else 202)


def _find(token: str) -> Webhook:
    hook = Webhook.objects.with_run().filter(token=token).first() if could_be_stored(token) else None
    if hook is None:
        raise Refusal(404, "webhook_not_found", "There is no such webhook. Check the URL.")
    return hook


def _verify(hook: Webhook, request: HttpRequest) -> None:
    try:
        verifier = conf.verifier(hook.verifier)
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
        how = "" if verdict is False else f" It gave {type(verdict).__name__}, and only True accepts."
        logger.warning("Verifier %r refused a callback.%s", hook.verifier, how)
        raise Refusal(401, "unverified", "The callback could not be verified. Check its signature and the secret.")
