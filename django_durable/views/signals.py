"""The route under `signals`."""

from collections.abc import Callable

from django.http import HttpRequest, JsonResponse

from django_durable.names import check_token
from django_durable.presentation.http import access, bodies
from django_durable.presentation.http.routing import Refusal
from django_durable.signals import api as signal_api
from django_durable.signals.models import SignalWaiter


def send(request: HttpRequest, token: str) -> JsonResponse:
    access.require(request, "send_signal")
    refuse_stray_slash(check_token(token), str)
    sent = signal_api.signal(token, bodies.json_value(request), idempotency_key=idempotency_key(request))
    buffered = not (sent.delivered or sent.duplicate)
    return JsonResponse({**sent._asdict(), "duplicate": sent.duplicate}, status=202 if buffered else 200)


def idempotency_key(request: HttpRequest) -> str | None:
    return request.headers.get("Idempotency-Key") or None


def refuse_stray_slash(name: str, token_of: Callable[[str], str]) -> None:
    """A name may end in a slash, but one typed by habit would buffer the payload where no run looks."""
    if name.endswith("/"):
        given, meant = token_of(name), token_of(name[:-1])
        if list(SignalWaiter.objects.filter(token__in=[given, meant]).values_list("token", flat=True)) == [meant]:
            detail = f"A run waits on {name[:-1]!r}, and none on {name!r}. Leave out the URL's final slash."
            raise Refusal(400, "invalid_argument", detail)
