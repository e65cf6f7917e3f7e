"""Retrying or dismissing a whole group of failures, a few seconds' worth in each request.

Nothing is kept between requests but the form. A run that has been dealt with leaves its group, so a sweep that was
interrupted is simply asked for again.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from itertools import islice
from typing import Any, NamedTuple, Self

from django.contrib.admin.models import CHANGE, LogEntry
from django.core import signing
from django.db.models import BigIntegerField
from django.db.models.functions import Cast
from django.utils import timezone
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_durable import db
from django_durable.client import failures, runs
from django_durable.client.failures import Failure
from django_durable.models import BufferedSignal, Run
from django_durable.store import excuses

SECONDS = 2.0


class Selection(NamedTuple):
    status: str
    workflow: str
    cause: str

    def members(self) -> Iterator[Failure]:
        return (each for each in failures.walk(self.status, self.workflow) if each.cause == self.cause)


@dataclass
class Sweep:
    total: int
    # When it was asked for: by the database's clock, and by that of the admin's log.
    asked_at: int = field(default_factory=db.now)
    logged_since: str = field(default_factory=lambda: timezone.now().isoformat())
    cursor: failures.Cursor = failures.START
    changed: int = 0
    # How many runs were left alone, by the reason.
    left: dict[str, int] = field(default_factory=dict)

    def signed(self, purpose: str) -> str:
        return signing.dumps(astuple(self), salt=purpose)

    @classmethod
    def unsigned(cls, text: str, purpose: str) -> Self | None:
        try:
            return cls(*signing.loads(text, salt=purpose))
        except signing.BadSignature:
            return None

    @property
    def done(self) -> int:
        return min(self.changed + sum(self.left.values()), self.total)

    def covers(self, failure: Failure) -> bool:
        """One that has failed since, perhaps on this very retry, is not among those that were agreed to."""
        return (failure.ended_at or failure.created_at) <= self.asked_at

    def go_on(self, selection: Selection, remedy: "Remedy", user: Any) -> bool:
        """Returns whether it has come to the end."""
        stop_at = time.monotonic() + SECONDS
        remaining = failures.walk(selection.status, selection.workflow, self.cursor)
        while batch := list(islice(remaining, remedy.batch)):
            if chosen := [each for each in batch if each.cause == selection.cause and self.covers(each)]:
                with db.transaction():
                    changed = [Run(pk=each) for each in remedy.apply(self, self._lock(chosen, user))]
                    LogEntry.objects.log_actions(user.pk, changed, CHANGE, str(remedy.logged))
                self.changed += len(changed)
            self.cursor = batch[-1].created_at, batch[-1].run_id
            if time.monotonic() >= stop_at:
                return False
        return True

    def _lock(self, chosen: Sequence[Failure], user: Any) -> list[Run]:
        """Those that stand as they were found. A second click waits here for the first, and then finds none."""
        ended = {each.run_id: each.ended_at for each in chosen}
        locked = Run.objects.filter(pk__in=ended).locked().only("status", "ended_at", "parent", "parent_token")
        rows: Any = locked.annotate(instant=Cast("ended_at", BigIntegerField()))
        same = [each for each in rows if each.status in failures.STATUSES and each.instant == ended[each.pk]]
        # A run that is blocked again bears no new time, so only the log can tell that it has had its retry.
        log = LogEntry.objects.filter(user=user.pk, action_time__gte=self.logged_since)
        return [each for each in same if each.ended_at or not log.filter(object_id=each.pk).exists()]

    def leave(self, reason: str) -> None:
        self.left[reason] = self.left.get(reason, 0) + 1


def _retry(sweep: Sweep, locked: list[Run]) -> Iterator[str]:
    for run in locked:
        if run.ended_at and run.parent_id and not BufferedSignal.objects.filter(token=run.parent_token).exists():
            sweep.leave(_("A parent has already acted on the failure."))
        elif runs.retry(run.pk):
            yield run.pk
        else:
            sweep.leave(_("A retry cannot help, as when undo steps have run. A run's own page says more."))


class Remedy(NamedTuple):
    statuses: tuple[str, ...]
    # Of this many runs at a time, in one transaction.
    batch: int
    # Given locked runs, it returns the ids of those that it changed.
    apply: Callable[[Sweep, list[Run]], Iterable[str]]
    logged: Any


REMEDIES = {
    # One at a time: a retry locks children too, and with several families that could deadlock.
    "retry": Remedy(failures.STATUSES, 1, _retry, gettext_lazy("Retried, from the Overview.")),
    "dismiss": Remedy(
        ("failed",),
        500,
        lambda sweep, locked: excuses.dismiss([each.pk for each in locked]),
        gettext_lazy("Dismissed, from the Overview."),
    ),
}
