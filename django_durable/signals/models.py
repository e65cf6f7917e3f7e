"""The tables of signals: waiters, the buffer, and receipts for idempotency keys."""

from typing import Self

from django.db import models
from django.db.models import Exists, OuterRef, Q, Subquery
from django.db.models.lookups import IsNull
from django.utils.translation import gettext_lazy as _

from django_durable.db.fields import InstantField, LargeTextField, ValueField
from django_durable.db.scoping import TenantManager, TenantMeta, TenantModel, TenantQuerySet, tenant_in
from django_durable.names import ENGINE_PREFIX
from django_durable.runs.run_model import Run
from django_durable.signals import token_prefixes


class SignalWaiterQuerySet(TenantQuerySet["SignalWaiter"]):
    def holder_of(self, token: str) -> str | None:
        """Return the id of the run that waits on the token, or None."""
        return self.filter(token=token).values_list("run", flat=True).first()


class SignalWaiter(TenantModel):
    """The one run that waits on a token."""

    token = models.CharField(_("token"), primary_key=True, max_length=255)
    run = models.ForeignKey("Run", models.CASCADE, verbose_name=_("run"), related_name="waiters", db_index=False)
    position = models.IntegerField(_("position"))
    deadline = InstantField(_("deadline"), null=True)
    # No sender may end this wait directly. It is set for a wait in a branch, where the run decides which wait ends
    # first, and also for a map and for a wait that includes a subscription.
    in_branch = models.BooleanField(db_default=False)
    # For a wait_until: the token on which saves of the watched row are reported.
    watches = models.CharField(max_length=255, null=True)
    created_at = InstantField(_("since"))

    name_fields = ("pk", "token", "run", "run_id")

    unscoped = SignalWaiterQuerySet.as_manager()
    objects = TenantManager.from_queryset(SignalWaiterQuerySet)()

    class Meta(TenantMeta):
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


# No run waits on a token with this prefix. A signal is moved there once its addressee can no longer take it.
UNREAD_PREFIX = f"{ENGINE_PREFIX}unread:"
_ORDINARY = Q(run=None) & (~Q(token__startswith=ENGINE_PREFIX) | Q(token__startswith=UNREAD_PREFIX))


class BufferedSignalQuerySet(TenantQuerySet["BufferedSignal"]):
    def repeats(self) -> Self:
        """Return the unrouted signals that repeat an earlier signal's idempotency key.

        These exist when both were sent at once, so that the second sender could not see the first signal.
        """
        same = {"token": OuterRef("token"), "idempotency_key": OuterRef("idempotency_key")}
        first = BufferedSignal.unscoped.filter(Q(routed=True) | Q(pk__lt=OuterRef("pk")), **same)
        return self.filter(Exists(first) | Exists(SignalReceipt.unscoped.filter(**same)), routed=False)

    def unclaimed(self) -> Self:
        """Return the signals on ordinary tokens that no run waits on."""
        return self.filter(_ORDINARY, ~Exists(SignalWaiter.unscoped.filter(token=OuterRef("token"))))

    def discardable(self) -> Self:
        """Return the signals that are unclaimed or unread, and the updates and broadcasts that no run waits for."""
        is_from_user = _ORDINARY | token_prefixes.users_messages() | Q(_addressee_has_ended())
        return self.filter(is_from_user, ~Exists(SignalWaiter.unscoped.filter(token=OuterRef("token"))))

    def unread(self) -> Self:
        """Return the signals that were accepted for a run which has ended or moved on without taking them."""
        # An unrouted signal may be about to restart its run.
        is_settled = Q(routed=True) | Q(restart_with=None)
        is_out_of_reach = Q(token__startswith=UNREAD_PREFIX) | Q(_addressee_has_ended())
        return self.filter(is_settled, is_out_of_reach, addressee__isnull=False)


def _tenant_of_run(field: str) -> Subquery:
    return Subquery(Run.unscoped.filter(pk=OuterRef(field)).values("tenant"))


def _addressee_has_ended() -> IsNull:
    # A scalar subquery keeps the planner from starting at the runs, of which very many have ended.
    return IsNull(Subquery(Run.unscoped.filter(pk=OuterRef("addressee")).values("ended_at")), False)


class BufferedSignal(TenantModel):
    """A signal that no run has taken yet. A token's signals are taken in the order of their ids."""

    token = models.CharField(_("token"), max_length=255)
    payload = ValueField(_("payload"), null=True)
    idempotency_key = models.CharField(_("idempotency key"), max_length=255, null=True)
    # For an engine token: the only run that could take the signal. The signal is pruned with that run.
    run = models.ForeignKey("Run", models.CASCADE, null=True, related_name="+", db_constraint=False, db_index=False)
    sent_at = InstantField(_("sent"))
    # A worker has woken the token's waiter, or found that there is none.
    routed = models.BooleanField(default=False)
    # A wait that begins at or after this time does not take the signal.
    expires_at = InstantField(_("expires"), null=True)
    # Set on a broadcast that is not in its topic's log yet, and on the router's reminder to copy that log to
    # subscribers.
    topic = models.CharField(max_length=255, null=True)
    # For a copy of a broadcast: the id to use instead of its own when signals on several tokens are put in order.
    place = models.BigIntegerField(null=True)
    # The id of the run that the sender was told would get this signal. See `unread.py`.
    addressee = models.CharField(max_length=255, null=True, db_column="restarts")
    # If the addressee is to be restarted when it completes without taking this signal: the `Start` to use, as JSON.
    restart_with = LargeTextField(null=True)

    tenant_source = models.Case(
        models.When(run__isnull=False, then=_tenant_of_run("run")),
        models.When(addressee__isnull=False, then=_tenant_of_run("addressee")),
        models.When(topic__isnull=False, then=tenant_in("topic")),
        default=tenant_in("token"),
    )
    name_fields = ("token", "run", "run_id")

    unscoped = BufferedSignalQuerySet.as_manager()
    objects = TenantManager.from_queryset(BufferedSignalQuerySet)()

    class Meta(TenantMeta):
        db_table = "durable_buffered_signals"
        verbose_name = _("buffered signal")
        verbose_name_plural = _("buffered signals")
        ordering = ["id"]
        default_permissions = ("view", "delete")
        indexes = [
            models.Index(name="durable_signal_order", fields=["token", "id"]),
            models.Index(name="durable_signal_unrouted", fields=["id"], condition=Q(routed=False)),
            models.Index(name="durable_signal_run", fields=["run"], condition=Q(run__isnull=False)),
            models.Index(name="durable_signal_restarts", fields=["addressee"], condition=Q(addressee__isnull=False)),
            models.Index(
                name="durable_signal_key",
                fields=["token", "idempotency_key"],
                condition=Q(idempotency_key__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return self.token


class SignalReceipt(TenantModel):
    """Remembers a delivered signal's idempotency key."""

    token = models.CharField(max_length=255)
    idempotency_key = models.CharField(max_length=255)
    created_at = InstantField()

    tenant_source = tenant_in("token")
    name_fields = ("token",)

    unscoped = TenantQuerySet.as_manager()
    objects = TenantManager.from_queryset(TenantQuerySet)()

    class Meta(TenantMeta):
        db_table = "durable_signal_receipts"
        default_permissions = ()
        constraints = [models.UniqueConstraint(name="durable_receipt_key", fields=["token", "idempotency_key"])]

    def __str__(self) -> str:
        return f"{self.token} {self.idempotency_key}"
