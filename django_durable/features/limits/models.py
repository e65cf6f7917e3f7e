"""The table of limit tickets."""

from typing import Any

from django.db import models
from django.db.models import Q

from django_durable.db.base_models import PinnedModel, PinnedQuerySet

# The `call` of the ticket that a run takes as a whole, and not for one step.
WHOLE_RUN = ""
# The `call` of a whole-run ticket whose pass has lost the run to a repair or a deletion. The ticket lasts as long as
# that pass's step.
OUTLIVED = "outlived"


def leave_for_admission(collector: Any, field: Any, tickets: Any, using: str) -> None:
    """Keep a deleted run's tickets, and mark them to be checked. This is the `on_delete` of `LimitTicket.run`.

    If the tickets were deleted with the run, nothing would admit the next tickets in their queues.
    """
    rows = list(tickets)
    get_field = LimitTicket._meta.get_field
    collector.add_field_update(get_field("look_at"), 0, rows)
    collector.add_field_update(get_field("expires_at"), None, rows)
    # A pass renews its tickets by its run's id. A new run with the same id must not mistake them for its own.
    collector.add_field_update(get_field("call"), OUTLIVED, [each for each in rows if each.call == WHOLE_RUN])
    collector.add_field_update(field, None, [each for each in rows if not each.lease])


class LimitTicket(PinnedModel):
    """A place in the queue for one key of a limit. It then becomes a slot, and last a start that counts in the rate."""

    class State(models.TextChoices):
        WAITING = "waiting"
        # The ticket has a slot and a share of the rate, and its run has been woken.
        ADMITTED = "admitted"
        TAKEN = "taken"
        SPENT = "spent"
        # Not a run's ticket: the queue admits nothing until `counts_until`.
        PAUSE = "pause"

    # The queue's id: a digest of the limit's name and the key.
    line = models.BigIntegerField()
    name = models.CharField(max_length=255)
    key = models.CharField(max_length=255)
    # The limit's config, for a worker that does not have the limit's code.
    concurrency = models.IntegerField(null=True)
    rate = models.IntegerField(null=True)
    period = models.BigIntegerField(null=True)

    run = models.ForeignKey(
        "Run", leave_for_admission, null=True, related_name="+", db_constraint=False, db_index=False
    )
    # Which of the run's steps the ticket is for, or WHOLE_RUN or OUTLIVED.
    call = models.TextField()
    priority = models.SmallIntegerField()
    state = models.CharField(max_length=16, choices=State)
    # The lease of the pass that is using the ticket. A cancel ends the run's lease but not its step, so the ticket has
    # an expiry of its own.
    lease = models.CharField(max_length=32, null=True)
    # These times are microseconds since the epoch. A user's transaction that locks the row keeps the lease from being
    # renewed. So such a transaction clears `expires_at`, and the lease's time starts again at the next check.
    expires_at = models.BigIntegerField(null=True)
    counts_until = models.BigIntegerField(null=True)
    # On a spent ticket into which others were merged: how many starts it stands for. NULL means one.
    starts = models.IntegerField(null=True)
    # When a worker should next check the ticket, and so its queue. NULL if never.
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
