"""The table of limit tickets."""

from typing import Any

from django.db import models
from django.db.models import Q

from django_durable.db.base_models import PinnedModel, PinnedQuerySet

# The `call` of the turn that a run takes as a whole.
WHOLE_RUN = ""
# What that becomes when its pass loses the run to a repair or a deletion. It lasts as long as that pass's step.
OUTLIVED = "outlived"


def leave_for_admission(collector: Any, field: Any, turns: Any, using: str) -> None:
    """When a run is deleted. If its turns went with it, nothing would admit the next in their lines."""
    own, named = list(turns), LimitTicket._meta.get_field
    collector.add_field_update(named("look_at"), 0, own)
    collector.add_field_update(named("expires_at"), None, own)
    # A pass renews the turns that it is using by its run's id. A new run with that id must not take them for its own.
    collector.add_field_update(named("call"), OUTLIVED, [each for each in own if each.call == WHOLE_RUN])
    collector.add_field_update(field, None, [each for each in own if not each.lease])


class LimitTicket(PinnedModel):
    """A place in the line for one key of a limit, then a slot, and last a start that counts against the rate."""

    class State(models.TextChoices):
        WAITING = "waiting"
        # It has a slot and a share of the rate, and its run has been woken.
        ADMITTED = "admitted"
        TAKEN = "taken"
        SPENT = "spent"
        # Nobody's turn: the line stands still until `counts_until`.
        PAUSE = "pause"

    # A digest of the limit's name and the key.
    line = models.BigIntegerField()
    name = models.CharField(max_length=255)
    key = models.CharField(max_length=255)
    # The limit's terms, for a worker that does not have its code.
    concurrency = models.IntegerField(null=True)
    rate = models.IntegerField(null=True)
    period = models.BigIntegerField(null=True)

    run = models.ForeignKey(
        "Run", leave_for_admission, null=True, related_name="+", db_constraint=False, db_index=False
    )
    # Which of the run's steps it is for.
    call = models.TextField()
    priority = models.SmallIntegerField()
    state = models.CharField(max_length=16, choices=State)
    # The pass that is using it. A cancel ends the run's lease but not its step, so this one has an expiry of its own.
    lease = models.CharField(max_length=32, null=True)
    # These are microseconds since the epoch. A user's transaction that holds the row keeps the lease from being
    # renewed, so it clears `expires_at`, and the time begins again at the next look.
    expires_at = models.BigIntegerField(null=True)
    counts_until = models.BigIntegerField(null=True)
    # When a worker should next look at it, and so at its line. NULL if never.
    look_at = models.BigIntegerField(null=True)

    objects = PinnedQuerySet.as_manager()

    class Meta(PinnedModel.Meta):
        db_table = "durable_turns"
        default_permissions = ()
        indexes = [
            models.Index(name="durable_turn_order", fields=["line", "state", "-priority", "id"]),
            models.Index(name="durable_turn_run", fields=["run"]),
            models.Index(
                name="durable_turn_counted", fields=["line", "counts_until"], condition=Q(counts_until__isnull=False)
            ),
            models.Index(name="durable_turn_look", fields=["look_at"], condition=Q(look_at__isnull=False)),
        ]

    def __str__(self) -> str:
        return f"{self.name} {self.key}"
