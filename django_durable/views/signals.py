from django.http import HttpRequest, JsonResponse

from django_durable.client import signals
from django_durable.views import access, bodies


def send(request: HttpRequest, token: str) -> JsonResponse:
    access.require(request, "send_signal")
    key = request.headers.get("Idempotency-Key") or None
    sent = signals.signal(token, bodies.json_value(request), idempotency_key=key)
    buffered = not (sent.delivered or sent.duplicate)
    return JsonResponse({**sent._asdict(), "duplicate": sent.duplicate}, status=202 if buffered else 200)
