"""The waiter's side of a signal: parking on tokens, and taking what has arrived. The caller holds the run's row."""

from collections.abc import Iterable, Iterator, Mapping

from django_durable.db import signal_sql
from django_durable.models import Checkpoint, Run, SignalWaiter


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


def take_oldest(cutoffs: Mapping[str, int]) -> tuple[str, str] | None:
    """Consume the oldest signal that was sent before its token's cutoff. Returns its token and its payload."""
    while True:
        heads = [row[0] for token, before in cutoffs.items() for row in signal_sql.oldest(token=token, before=before)]
        if not heads:
            return None
        for token, payload, key in signal_sql.take(id=min(heads)):
            if key is None or signal_sql.keep_receipt(token=token, key=key):
                return token, payload or "null"
