import secrets
from typing import Self

from django.db import models
from django.http import HttpRequest
from django.urls import NoReverseMatch, reverse
from django.utils.translation import gettext_lazy as _

from django_durable import instants
from django_durable.errors import ConfigError
from django_durable.models.addresses import absolute_url
from django_durable.models.base import PinnedModel, PinnedQuerySet
from django_durable.models.fields import InstantField


def new_token() -> str:
    return secrets.token_hex(32)


class WebhookQuerySet(PinnedQuerySet["Webhook"]):
    def with_run(self) -> Self:
        return self.select_related("run").defer("run__input", "run__result")


class Webhook(PinnedModel):
    """A secret URL whose callbacks become signals on `signal_token`."""

    # Not the primary key, which the admin puts in its URLs and its log.
    token = models.CharField(max_length=64, unique=True, default=new_token)
    signal_token = models.CharField(_("token"), max_length=255)
    # Set for ctx.webhook(), and not for mint_webhook().
    run = models.ForeignKey("Run", models.CASCADE, verbose_name=_("run"), null=True, related_name="webhooks")
    verifier = models.CharField(_("verifier"), max_length=255, blank=True)
    dedupe = models.BooleanField(_("ignores a repeated body"), default=True)
    created_at = InstantField(_("minted"))
    expires_at = InstantField(_("expires"), null=True)
    revoked_at = InstantField(_("revoked"), null=True)
    last_called_at = InstantField(_("last callback"), null=True)
    last_body_digest = models.CharField(max_length=64, blank=True)

    objects = WebhookQuerySet.as_manager()

    class Meta(PinnedModel.Meta):
        db_table = "durable_webhooks"
        verbose_name = _("webhook")
        verbose_name_plural = _("webhooks")
        default_permissions = ("add", "view")

    def __str__(self) -> str:
        return self.signal_token

    @property
    def url(self) -> str:
        return self.url_for(None)

    def url_for(self, request: HttpRequest | None) -> str:
        """Without DURABLE["BASE_URL"], a request tells the site's address."""
        try:
            return absolute_url(reverse("django_durable:webhook", args=[self.token]), request)
        except NoReverseMatch:
            raise ConfigError(
                'A webhook needs its route. Add path("durable/", include("django_durable.urls")) to urlpatterns.'
            ) from None

    def status_at(self, now: int) -> str:
        """One of "open", "revoked", "expired" and "ended", which is its run's doing."""
        if self.revoked_at:
            return "revoked"
        if self.expires_at is not None and instants.from_datetime(self.expires_at) <= now:
            return "expired"
        return "ended" if self.run and (self.run.has_ended or self.run.cancelling) else "open"
