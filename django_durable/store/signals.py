"""The sender's side of a signal, and the router that introduces buffered signals to their waiters."""

from typing import NamedTuple

from django_durable import db
from django_durable.db import locking, signal_sql
from django_durable.db.dialects import to_json
from django_durable.models import BufferedSignal, SignalWaiter

_BATCH = 500


class SignalResult(NamedTuple):
    """`delivered` is False if the signal was buffered for now, or was a `duplicate`."""

    delivered: bool
    run_id: str | None

    @property
    def duplicate(self) -> bool:
        """Its idempotency key had been used on this token, so nothing was sent."""
        return isinstance(self, _Duplicate)


class _Duplicate(SignalResult):
    __slots__ = ()


def send(token: str, payload: str, key: str | None = None, *, owner: str | None = None) -> SignalResult:
    """Deliver at once if that takes no waiting; otherwise buffer."""
    if run_id := signal_sql.deliver(token=token, payload=str(payload), key=key):
        db.notify()
        return SignalResult(True, run_id)
    return buffer(token, payload, key, owner=owner)


def buffer(token: str, payload: str, key: str | None = None, *, owner: str | None = None) -> SignalResult:
    if not signal_sql.buffer(token=token, payload=str(payload), key=key, owner=owner):
        return _Duplicate(False, None)
    db.notify()
    return SignalResult(False, None)


def route(after: int = 0) -> tuple[int, int]:
    """Wake the waiters of one batch of new signals; the runs take the signals themselves.

    Returns how many runs were woken, and where to go on from (0 at the end). A signal whose run is locked
    stays unrouted, for the next round.
    """
    with locking.engine_transaction():
        signals = signal_sql.unrouted(after=after, limit=_BATCH)
        if keyed := [pk for pk, _, has_key in signals if has_key]:
            BufferedSignal.objects.filter(pk__in=keyed).repeats().delete()
        waiters = SignalWaiter.objects.filter(token__in={token for _, token, _ in signals})
        waiting = dict(waiters.values_list("token", "run_id"))
        woken = {row[0] for row in signal_sql.wake(run_ids=to_json(list(waiting.values())))} if waiting else set()
        routed = [pk for pk, token, _ in signals if token not in waiting or waiting[token] in woken]
        BufferedSignal.objects.filter(pk__in=routed).update(routed=True)
    return len(woken), signals[-1][0] if len(signals) == _BATCH else 0


def route_all() -> None:
    after = 0
    while after := route(after)[1]:
        pass
