"""Takes a selection of runs through a bulk repair, a few seconds' worth in each request.

The only state between requests is a signed field of the form. No repair is made twice, so an interrupted bulk action
can simply be requested again.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from django.core import signing
from django.db.models import Q
from django.utils.translation import gettext as _

from django_durable import db, instants
from django_durable.errors import clipped
from django_durable.features.repairs.bulk import Progress
from django_durable.presentation.admin.action_view import new_key
from django_durable.runs.batches import START, Cursor
from django_durable.runs.run_model import RunQuerySet

# A request begins no new batch after this long.
SECONDS = 2.0
BATCH = 100
# How many different reasons for skipping runs are reported.
_MAX_REASONS = 5

# Each batch of runs, with the cursor at its end. Oldest first, since repairing a parent also repairs its children.
Batches = Iterator[tuple[RunQuerySet, Cursor]]


class Selection(Protocol):
    """The runs that a bulk action is for."""

    def failed(self, limit: int) -> RunQuerySet:
        """Return the oldest of the failed runs."""

    def batches(self, after: Cursor) -> Batches:
        """Yield the runs that come after the cursor, a batch at a time."""


class ListSelection(NamedTuple):
    """The runs that were selected in the admin's list of runs."""

    runs: RunQuerySet

    def failed(self, limit: int) -> RunQuerySet:
        return self.runs.filter(status="failed").order_by("created_at", "pk")[:limit]

    def batches(self, after: Cursor) -> Batches:
        cursors = self.runs.order_by("created_at", "pk").values_list("created_at", "pk")
        rest = cursors if after == START else cursors.filter(_after_cursor(after))
        while batch := list(rest[:BATCH]):
            last_created_at, last_pk = batch[-1]
            after = (instants.from_datetime(last_created_at), last_pk)
            yield self.runs.filter(pk__in=[pk for _created_at, pk in batch]), after
            rest = cursors.filter(_after_cursor(after))


def _after_cursor(cursor: Cursor) -> Q:
    """Return the filter for the runs that come after the cursor, in the order of (created_at, pk)."""
    return Q(created_at__gte=cursor[0]) & ~Q(created_at=cursor[0], pk__lte=cursor[1])


@dataclass
class BulkProgress:
    """The state of one bulk action, which the form carries from request to request."""

    total: int = 0
    # When the confirmation page was made.
    asked_at: int = field(default_factory=db.now)
    # Identifies this bulk action, so that a form which is sent again does not repeat it.
    key: str = field(default_factory=new_key)
    # The risks that the confirmation form asked about. See `BulkAction.risks`.
    risks: dict[str, Any] = field(default_factory=dict)
    cursor: Cursor = START
    changed: int = 0
    # How many runs were skipped, by reason.
    skipped: dict[str, int] = field(default_factory=dict)

    def signed(self, purpose: str) -> str:
        """Serialize and sign the state, for a hidden field of the form."""
        return signing.dumps(astuple(self), salt=purpose)

    @classmethod
    def from_signed(cls, text: str, purpose: str) -> Self | None:
        """Read what `signed` returned. Return None if the signature is not valid for this purpose."""
        try:
            state = cls(*signing.loads(text, salt=purpose))
        except signing.BadSignature:
            return None
        # JSON has turned the tuple into a list.
        state.cursor = (state.cursor[0], state.cursor[1])
        return state

    @property
    def done(self) -> int:
        return min(self.changed + sum(self.skipped.values()), self.total)

    def advance(self, selection: Selection, repair: Callable[[RunQuerySet], Iterator[Progress]]) -> bool:
        """Repair batches until the selection ends or the request's time is up. Return whether it has ended."""
        stop_at = time.monotonic() + SECONDS
        for runs, cursor in selection.batches(self.cursor):
            for progress in repair(self.confirmed_runs(runs)):
                for outcome in progress.outcomes:
                    self._count(clipped(outcome.refusal, 500))
            self.cursor = cursor
            if cursor[0] > self.asked_at:
                break
            if time.monotonic() >= stop_at:
                return False
        return True

    def confirmed_runs(self, runs: RunQuerySet) -> RunQuerySet:
        """Filter out the runs that started after the count, since the operator did not confirm those."""
        return runs.filter(created_at__lte=self.asked_at)

    def not_ended_since(self, runs: RunQuerySet) -> RunQuerySet:
        """Filter out the runs that ended after the count. Such a failure may be the result of this very retry."""
        return runs.exclude(ended_at__gt=self.asked_at)

    def _count(self, refusal: str) -> None:
        """Count one run as changed, or as skipped for the reason `refusal`."""
        if not refusal:
            self.changed += 1
            return
        # Cap the number of reasons. A reason may name a run, and each one becomes a message of its own.
        if refusal not in self.skipped and len(self.skipped) >= _MAX_REASONS:
            refusal = _("There were other reasons.")
        self.skipped[refusal] = self.skipped.get(refusal, 0) + 1
