"""The tables of signals: waiters, the buffer, and receipts for idempotency keys."""

from typing import Self

from django.db import models
from django.db.models import Exists, OuterRef, Q
from django.utils.translation import gettext_lazy as _

from django_durable.db.base_models import PinnedModel, PinnedQuerySet
from django_durable.db.fields import InstantField, ValueField
from django_durable.names import ENGINE_PREFIX
from django_durable.signals import token_prefixes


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


_ORDINARY = Q(run=None) & ~Q(token__startswith=ENGINE_PREFIX)


class BufferedSignalQuerySet(PinnedQuerySet["BufferedSignal"]):
    def repeats(self) -> Self:
        """Those whose sender could not see the first with that key, because both were being sent at once."""
        same = {"token": OuterRef("token"), "idempotency_key": OuterRef("idempotency_key")}
        first = BufferedSignal.objects.filter(Q(routed=True) | Q(pk__lt=OuterRef("pk")), **same)
        return self.filter(Exists(first) | Exists(SignalReceipt.objects.filter(**same)), routed=False)

    def unclaimed(self) -> Self:
        """Sent to an ordinary token on which nothing waits."""
        return self.filter(_ORDINARY, ~Exists(SignalWaiter.objects.filter(token=OuterRef("token"))))

    def discardable(self) -> Self:
        """Unclaimed, or an update or a broadcast that its run is not waiting for."""
        is_users = _ORDINARY | token_prefixes.users_messages()
        return self.filter(is_users, ~Exists(SignalWaiter.objects.filter(token=OuterRef("token"))))


class BufferedSignal(PinnedModel):
    """A signal that no run has taken yet. A token's signals are taken in the order of their ids."""

    token = models.CharField(_("token"), max_length=255)
    payload = ValueField(_("payload"), null=True)
    idempotency_key = models.CharField(_("idempotency key"), max_length=255, null=True)
    # For an engine token: the only run that could take the signal, with which it is pruned.
    run = models.ForeignKey("Run", models.CASCADE, null=True, related_name="+", db_constraint=False, db_index=False)
    sent_at = InstantField(_("sent"))
    # A worker has woken the token's waiter, or found that there is none.
    routed = models.BooleanField(default=False)
    # No wait that begins from then on takes it.
    expires_at = InstantField(_("expires"), null=True)
    # Of a broadcast that is not in its topic's log yet, and of the router's reminder to hand that log out.
    topic = models.CharField(max_length=255, null=True)
    # Of a broadcast's copy: the id that stands for its own, when the earliest of several tokens' signals is wanted.
    place = models.BigIntegerField(null=True)
    # The id of the run that starts afresh if it completes without taking this signal, and as JSON, how it does.
    restarts = models.CharField(max_length=255, null=True)
    restart_with = models.TextField(null=True)

    objects = BufferedSignalQuerySet.as_manager()

    class Meta(PinnedModel.Meta):
        db_table = "durable_buffered_signals"
        verbose_name = _("buffered signal")
        verbose_name_plural = _("buffered signals")
        ordering = ["id"]
        default_permissions = ("view", "delete")
        indexes = [
            models.Index(name="durable_signal_order", fields=["token", "id"]),
            models.Index(name="durable_signal_unrouted", fields=["id"], condition=Q(routed=False)),
            models.Index(name="durable_signal_run", fields=["run"], condition=Q(run__isnull=False)),
            models.Index(name="durable_signal_restarts", fields=["restarts"], condition=Q(restarts__isnull=False)),
            models.Index(
                name="durable_signal_key",
                fields=["token", "idempotency_key"],
                condition=Q(idempotency_key__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return self.token


class SignalReceipt(PinnedModel):
    """Remembers a delivered signal's idempotency key."""

    token = models.CharField(max_length=255)
    idempotency_key = models.CharField(max_length=255)
    created_at = InstantField()

    objects = PinnedQuerySet.as_manager()

    class Meta(PinnedModel.Meta):
        db_table = "durable_signal_receipts"
        default_permissions = ()
        constraints = [models.UniqueConstraint(name="durable_receipt_key", fields=["token", "idempotency_key"])]

    def __str__(self) -> str:
        return f"{self.token} {self.idempotency_key}"
