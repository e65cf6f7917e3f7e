"""Taking a selection through `store.bulk`, a few seconds' worth in each request.

Nothing is kept between requests but the form. No repair is made twice, so one that was interrupted is asked for again.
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

SECONDS = 2.0
BATCH = 100
# Of the reasons for which runs were left alone, this many are given.
_REASONS = 5

# Each batch, with the place at which it ends. Oldest first, since a parent sees to its children.
Batches = Iterator[tuple[RunQuerySet, Cursor]]


class Selection(Protocol):
    """The runs that a bulk action is for."""

    def failed(self, limit: int) -> RunQuerySet:
        """Return the oldest of the failed runs."""

    def batches(self, after: Cursor) -> Batches:
        """Yield the runs that come after the cursor, a batch at a time."""


class ListSelection(NamedTuple):
    """What was selected in the list of runs."""

    runs: RunQuerySet

    def failed(self, limit: int) -> RunQuerySet:
        return self.runs.filter(status="failed").order_by("created_at", "pk")[:limit]

    def batches(self, after: Cursor) -> Batches:
        places = self.runs.order_by("created_at", "pk").values_list("created_at", "pk")
        rest = places if after == START else places.filter(_beyond(after))
        while batch := list(rest[:BATCH]):
            after = instants.from_datetime(batch[-1][0]), batch[-1][1]
            yield self.runs.filter(pk__in=[pk for _created_at, pk in batch]), after
            rest = places.filter(_beyond(after))


def _beyond(place: Cursor) -> Q:
    return Q(created_at__gte=place[0]) & ~Q(created_at=place[0], pk__lte=place[1])


@dataclass
class BulkProgress:
    total: int = 0
    asked_at: int = field(default_factory=db.now)
    key: str = field(default_factory=new_key)
    # What its form asked about, besides the number.
    risks: dict[str, Any] = field(default_factory=dict)
    cursor: Cursor = START
    changed: int = 0
    # How many runs were left alone, by the reason.
    left: dict[str, int] = field(default_factory=dict)

    def signed(self, purpose: str) -> str:
        return signing.dumps(astuple(self), salt=purpose)

    @classmethod
    def unsigned(cls, text: str, purpose: str) -> Self | None:
        try:
            sweep = cls(*signing.loads(text, salt=purpose))
        except signing.BadSignature:
            return None
        sweep.cursor = sweep.cursor[0], sweep.cursor[1]
        return sweep

    @property
    def done(self) -> int:
        return min(self.changed + sum(self.left.values()), self.total)

    def go_on(self, selection: Selection, repair: Callable[[RunQuerySet], Iterator[Progress]]) -> bool:
        """Returns whether it has come to the end."""
        stop_at = time.monotonic() + SECONDS
        for runs, cursor in selection.batches(self.cursor):
            for progress in repair(self.counted(runs)):
                for outcome in progress.outcomes:
                    self._count(clipped(outcome.refusal, 500))
            self.cursor = cursor
            if cursor[0] > self.asked_at:
                break
            if time.monotonic() >= stop_at:
                return False
        return True

    def counted(self, runs: RunQuerySet) -> RunQuerySet:
        """One that started after the count is not among those that were agreed to."""
        return runs.filter(created_at__lte=self.asked_at)

    def not_ended_since(self, runs: RunQuerySet) -> RunQuerySet:
        """Nor is a failure that came after it, perhaps of this very retry."""
        return runs.exclude(ended_at__gt=self.asked_at)

    def _count(self, refusal: str) -> None:
        if not refusal:
            self.changed += 1
            return
        # A reason may name a run, and each would be a message of its own.
        if refusal not in self.left and len(self.left) >= _REASONS:
            refusal = _("There were other reasons.")
        self.left[refusal] = self.left.get(refusal, 0) + 1
