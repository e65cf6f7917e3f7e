"""The waiter's side of a signal: parking on tokens, and taking what has arrived. The caller holds the run's row."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import starmap
from typing import NamedTuple

from django.db.models import QuerySet

from django_durable import instants
from django_durable.runs.checkpoint_model import Checkpoint
from django_durable.runs.run_model import Run
from django_durable.signals import signal_sql, token_prefixes
from django_durable.signals.models import BufferedSignal, SignalWaiter


class TokenBusy(Exception):
    """The token's present waiter is locked by another transaction, which this one must not wait for."""


def tokens_held(run_id: str, position: int) -> list[str]:
    return list(SignalWaiter.objects.filter(run=run_id, position=position).values_list("token", flat=True))


def positions_parked(run_id: str) -> list[int]:
    """Each once for every token that it holds."""
    return list(SignalWaiter.objects.filter(run=run_id).values_list("position", flat=True))


def first_signals(run_id: str) -> list[tuple[int, int]]:
    """For each token of the run's that has a signal, oldest first: its wait's position, and when it was sent."""
    return signal_sql.first_signals(run_id=run_id)


def was_replaced(run_id: str, position: int) -> bool:
    return Checkpoint.objects.filter(run=run_id, position=position).replaced().exists()


def park(
    run_id: str, position: int, tokens: Iterable[str], deadline: int | None, in_branch: bool
) -> list[tuple[str, str]]:
    """Become the waiter on each token. Returns each run that was replaced, with the token that it lost."""
    replaced: list[tuple[str, str]] = []
    # In one order, so that two runs that want the same tokens cannot deadlock.
    for token in sorted(tokens):
        while not signal_sql.park(
            token=token, run_id=run_id, position=position, deadline=deadline, in_branch=in_branch
        ):
            replaced += _replace(token, run_id)
    return replaced


def _replace(token: str, by: str) -> Iterator[tuple[str, str]]:
    for waiter in SignalWaiter.objects.filter(token=token):
        if not Run.objects.filter(pk=waiter.run_id).locked(skip=True):
            raise TokenBusy
        if SignalWaiter.objects.filter(token=token, run=waiter.run_id).delete()[0]:
            Checkpoint.objects.filter(run=waiter.run_id, position=waiter.position).open().update(replaced_by=by)
            yield waiter.run_id, token


def unpark(run_id: str, position: int) -> None:
    signal_sql.unpark(run_id=run_id, position=position)


class Head(NamedTuple):
    """The first signal in a token's buffer."""

    place: int
    pk: int
    token: str
    expires_at: int | None


class Taken(NamedTuple):
    token: str
    payload: str
    sent_at: int


def oldest(cutoffs: Mapping[str, int]) -> Head | None:
    """Of the signals that were sent before their token's cutoff."""
    rows = (row for token, before in cutoffs.items() for row in signal_sql.oldest(token=token, before=before))
    return min(starmap(Head, rows), default=None)


def take(run_id: str, head: Head) -> Taken | None:
    """None if it has gone, or turns out to be a repeat."""
    for token, payload, key, sent_at, restarts in signal_sql.take(id=head.pk):
        if key is None or signal_sql.keep_receipt(token=token, key=key):
            rules = token_prefixes.of_token(token)
            if rules:
                rules.on_take(token, payload)
            if restarts == run_id:
                Run.objects.filter(pk=run_id).update(restart_token=token)
            return Taken(token, payload or "null", sent_at)
    return None


def open_since(token: str, signalled_at: int | None) -> int:
    """When the wait on this token would have begun, had a worker taken its run as soon as there was cause to."""
    row = SignalWaiter.objects.filter(token=token).values_list("created_at", "run__claimed_at", "run__was_due_at")
    parked, claimed, due = (instants.from_datetime(each) if each else 0 for each in row.get())
    if parked < claimed:
        return parked
    return parked - max(claimed - min(due or claimed, signalled_at or claimed), 0)


def keep_keys(expired: QuerySet[BufferedSignal]) -> None:
    """So that a repeat is refused whether or not the first has been dropped yet."""
    for token, key in expired.exclude(idempotency_key=None).values_list("token", "idempotency_key"):
        signal_sql.keep_receipt(token=token, key=key)


def drop_expired(token: str, by: int) -> None:
    expired = BufferedSignal.objects.filter(token=token, expires_at__lte=by)
    keep_keys(expired)
    expired.delete()
