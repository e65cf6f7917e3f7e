"""Retrying or dismissing a whole group of failures, a few seconds' worth in each request.

Nothing is kept between requests but the form. A run that has been dealt with leaves its group, so a sweep that was
interrupted is simply asked for again.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from itertools import islice
from typing import Any, NamedTuple, Self

from django.contrib.admin.models import CHANGE, LogEntry
from django.core import signing
from django.db.models import Q
from django.db.models.functions import Lower
from django.utils import timezone
from django.utils.translation import gettext as _

from django_durable import db
from django_durable.client import failures
from django_durable.client.failures import Failure
from django_durable.errors import RunNotFoundError
from django_durable.models import BufferedSignal, Run
from django_durable.models.run import RunQuerySet
from django_durable.store import bulk, excuses, repairs
from django_durable.store.families import lock_for_repair

SECONDS = 2.0
BATCH = 100
_REASONS = 5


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

    def go_on(self, selection: Selection, remedy: "Remedy", user: Any) -> bool:
        """Returns whether it has come to the end."""
        stop_at = time.monotonic() + SECONDS
        remaining = failures.walk(selection.status, selection.workflow, self.cursor)
        while batch := list(islice(remaining, BATCH)):
            if chosen := [each.run_id for each in batch if each.cause == selection.cause]:
                remedy.apply(self, chosen, user)
            self.cursor = batch[-1].created_at, batch[-1].run_id
            if time.monotonic() >= stop_at:
                return False
        return True

    def agreed(self, run_ids: Sequence[str]) -> RunQuerySet:
        """One that has failed since, perhaps on this very retry, is not among those that were agreed to."""
        in_time = Q(ended_at__lte=self.asked_at) | Q(ended_at=None, created_at__lte=self.asked_at)
        # By their ids alone. Given the status as it is, SQLite would go through every failed run.
        found = Run.objects.filter(pk__in=run_ids).alias(state=Lower("status"))
        return found.filter(in_time, state__in=failures.STATUSES, excused=None)

    def log(self, run_ids: Sequence[str], user: Any, text: str) -> None:
        """In the transaction of the change."""
        LogEntry.objects.log_actions(user.pk, [Run(pk=each) for each in run_ids], CHANGE, text)
        self.changed += len(run_ids)

    def leave(self, reason: str) -> None:
        # A reason may name a run, and each would be a message of its own.
        if reason not in self.left and len(self.left) >= _REASONS:
            reason = _("There were other reasons.")
        self.left[reason] = self.left.get(reason, 0) + 1


def _retry(sweep: Sweep, run_ids: list[str], user: Any) -> None:
    text = _("Retried, from the Overview.")
    with db.transaction():
        simple = repairs.retry_simple_ones(sweep.agreed(run_ids).filter(parent=None), dry_run=False)
        sweep.log(simple, user, text)
    # One at a time: a retry locks relatives too, and with several families that could deadlock.
    for run_id in [each for each in run_ids if each not in simple]:
        with suppress(RunNotFoundError), db.transaction():
            # A second click waits here for the first, and then finds nothing to do.
            run = lock_for_repair(run_id)
            # A run that is blocked again bears no new time, so only the log can tell that it has had its retry.
            logged = LogEntry.objects.filter(user=user.pk, action_time__gte=sweep.logged_since, object_id=run_id)
            if not sweep.agreed([run_id]).exists() or (run.status == "blocked" and logged.exists()):
                continue
            if refusal := _retry_one(run):
                sweep.leave(refusal)
            else:
                sweep.log([run_id], user, text)


def _retry_one(run: Run) -> str:
    """Why it was left alone, or ""."""
    if run.has_ended and run.parent_id and not BufferedSignal.objects.filter(token=run.parent_token).exists():
        return _("Its parent has already acted on the failure.")
    *_earlier, last = bulk.retry_all(Run.objects.filter(pk=run.pk))
    return last.outcomes[0].refusal


def _dismiss(sweep: Sweep, run_ids: list[str], user: Any) -> None:
    with db.transaction():
        locked = list(sweep.agreed(run_ids).locked().values_list("pk", flat=True))
        sweep.log(excuses.dismiss(locked), user, _("Dismissed, from the Overview."))


class Remedy(NamedTuple):
    statuses: tuple[str, ...]
    apply: Callable[[Sweep, list[str], Any], None]


REMEDIES = {"retry": Remedy(failures.STATUSES, _retry), "dismiss": Remedy(("failed",), _dismiss)}
