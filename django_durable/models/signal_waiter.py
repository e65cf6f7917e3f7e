from django.db import models
from django.utils.translation import gettext_lazy as _

from django_durable.models.base import PinnedModel, PinnedQuerySet
from django_durable.models.fields import InstantField


class SignalWaiterQuerySet(PinnedQuerySet["SignalWaiter"]):
    def holder_of(self, token: str) -> str | None:
        """The id of the run that waits on the token."""
        return self.filter(token=token).values_list("run", flat=True).first()


class SignalWaiter(PinnedModel):
    """The one run that waits on a token."""

    token = models.CharField(_("token"), primary_key=True, max_length=255)
    run = models.ForeignKey("Run", models.CASCADE, verbose_name=_("run"), related_name="waiters", db_index=False)
    position = models.IntegerField(_("position"))
    deadline = InstantField(_("deadline"), null=True)
    # The run decides which of its waits ends first, so no sender may end this one.
    in_branch = models.BooleanField(db_default=False)
    # Of a wait_until: the token on which saves of its row are reported.
    watches = models.CharField(max_length=255, null=True)
    created_at = InstantField(_("since"))

    objects = SignalWaiterQuerySet.as_manager()

    class Meta(PinnedModel.Meta):
        db_table = "durable_signal_waiters"
        verbose_name = _("waiter")
        verbose_name_plural = _("waiters")
        default_permissions = ("view",)
        indexes = [
            models.Index(name="durable_waiter_run", fields=["run"]),
            models.Index(name="durable_waiter_watches", fields=["watches"], condition=models.Q(watches__isnull=False)),
        ]

    def __str__(self) -> str:
        return self.token
