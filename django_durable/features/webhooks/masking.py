"""Finds webhooks' secrets in text, and hides them."""

import re
from collections.abc import Callable
from functools import partial

from django.urls import NoReverseMatch, reverse

from django_durable.features.webhooks.models import SECRET_DIGITS, Webhook

MASK = "[secret]"
# A shorter piece of a secret, as a preview may end in, leaves too much to guess.
_PIECE = re.compile("[0-9a-f]{16,}")
# A slash, as it is and in a query string or in JSON.
_SLASH = r"(?:\\*/|%(?:25)*2[Ff])"
_BATCH = 10_000


def masker(text: str) -> Callable[[str], str]:
    """What masks the parts of `text`: every URL of our route, and any stored secret that stands alone."""
    # From the end, since an escape before a secret, such as %2f or \u00e9, may end in digits of its own.
    found = list({each[-SECRET_DIGITS:] for each in _PIECE.findall(text) if len(each) >= SECRET_DIGITS})
    batches = (found[start : start + _BATCH] for start in range(0, len(found), _BATCH))
    secrets = [token for each in batches for token in Webhook.objects.filter(token__in=each).values_list("token")]
    return partial(_mask, _url_pattern(), " ".join(token for (token,) in secrets))


def _url_pattern() -> re.Pattern[str] | None:
    try:
        route = reverse("django_durable:webhook", args=["-"]).rpartition("-")[0]
    except NoReverseMatch:
        return None
    return re.compile(f"({_SLASH.join(map(re.escape, route.split('/')))}){_PIECE.pattern}")


def _mask(url: re.Pattern[str] | None, secrets: str, text: str) -> str:
    if url:
        text = url.sub(rf"\1{MASK}", text)
    if not secrets:
        return text
    return _PIECE.sub(
        lambda piece: piece[0][:-SECRET_DIGITS] + MASK if piece[0][-SECRET_DIGITS:] in secrets else piece[0], text
    )
