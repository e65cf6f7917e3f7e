import secrets

from django.db import models
from django.urls import NoReverseMatch, reverse
from django.utils.translation import gettext_lazy as _

from django_durable import conf, instants
from django_durable.errors import ConfigError
from django_durable.models.base import PinnedModel, PinnedQuerySet
from django_durable.models.fields import InstantField


def new_token() -> str:
    return secrets.token_hex(32)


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

    objects = PinnedQuerySet.as_manager()

    class Meta(PinnedModel.Meta):
        db_table = "durable_webhooks"
        verbose_name = _("webhook")
        verbose_name_plural = _("webhooks")
        default_permissions = ("add", "view")

    def __str__(self) -> str:
        return self.signal_token

    @property
    def url(self) -> str:
        try:
            return conf.absolute_url(reverse("django_durable:webhook", args=[self.token]))
        except NoReverseMatch:
            raise ConfigError(
                'A webhook needs its route. Add path("durable/", include("django_durable.urls")) to urlpatterns.'
            ) from None

    def is_open(self, now: int) -> bool:
        expired = self.expires_at is not None and instants.from_datetime(self.expires_at) <= now
        return not (expired or self.revoked_at or (self.run and (self.run.has_ended or self.run.cancelling)))
