"""Verifiers for DURABLE["WEBHOOK_VERIFIERS"]. This module can be imported from settings."""

from typing import TYPE_CHECKING

from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook, WebhookVerificationError

from django_durable.errors import ConfigError

if TYPE_CHECKING:
    from django.http import HttpRequest

__all__ = ["StandardWebhooks"]


class StandardWebhooks:
    """Accepts a request that was signed in the last five minutes. Give two secrets while one replaces the other."""

    def __init__(self, secret: str, *more: str) -> None:
        try:
            self._keys = [Webhook(each.strip()) for each in (secret, *more)]
        except (AttributeError, EmptyWebhookSecretError, ValueError):
            raise ConfigError('A Standard Webhooks secret is "whsec_" and base64. Copy it from the provider.') from None

    def __call__(self, request: "HttpRequest") -> bool:
        for key in self._keys:
            try:
                key.verify(request.body, dict(request.headers), json_parse=False)
            except (WebhookVerificationError, ValueError):
                continue
            return True
        return False
