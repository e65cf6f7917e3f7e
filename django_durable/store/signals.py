"""The sender's side of a signal, and the router that introduces buffered signals to their waiters."""

from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

from django_durable import db
from django_durable.db import locking, signal_sql
from django_durable.db.dialects import to_json
from django_durable.models import BufferedSignal, SignalWaiter
from django_durable.names import FEED_PREFIX, ROW_PREFIX, SAVED_PREFIX, TOPIC_PREFIX
from django_durable.store import broadcasts, restarts, watches

_BATCH = 500
# Where to go on from, when routing has itself buffered signals.
_FROM_THE_START = -1


class _Unrouted(NamedTuple):
    pk: int
    token: str
    has_key: bool
    restarts: str | None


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


def send(token: str, payload: str, key: str | None = None, **terms: str | int | None) -> SignalResult:
    """Deliver at once if that takes no waiting; otherwise buffer."""
    if run_id := signal_sql.deliver(token=token, payload=str(payload), key=key):
        db.notify()
        return SignalResult(True, run_id)
    return buffer(token, payload, key, **terms)


def buffer(token: str, payload: str, key: str | None = None, **terms: str | int | None) -> SignalResult:
    """Its `terms` are its `owner` run, a `ttl`, or the run that it `restarts` and what to `restart_with`."""
    if not signal_sql.buffer(token=token, payload=payload, key=key, **terms):
        return _Duplicate(False, None)
    db.notify()
    return SignalResult(False, None)


def route(after: int = 0) -> tuple[int, int]:
    """Wake the waiters of one batch of new signals; the runs take the signals themselves.

    Returns how many runs were woken, and where to go on from (0 at the end). A signal whose run is locked
    stays unrouted, for the next round.
    """
    with locking.engine_transaction():
        batch = list(starmap(_Unrouted, signal_sql.unrouted(after=after, limit=_BATCH)))
        if keyed := [each.pk for each in batch if each.has_key]:
            BufferedSignal.objects.filter(pk__in=keyed).repeats().delete()
        signals = [each for each in batch if not each.token.startswith((TOPIC_PREFIX, FEED_PREFIX, SAVED_PREFIX))]
        restarted, locked = restarts.route({each.restarts for each in signals if each.restarts})
        woken = _wake_waiters([each for each in signals if each.restarts not in locked])
        has_more = len(signals) < len(batch) and _relay(batch)
    return woken + restarted, _FROM_THE_START if has_more else batch[-1].pk if len(batch) == _BATCH else 0


def _wake_waiters(signals: Sequence[_Unrouted]) -> int:
    waiters = SignalWaiter.objects.filter(token__in={each.token for each in signals})
    waiting = dict(waiters.values_list("token", "run_id"))
    woken = {row[0] for row in signal_sql.wake(run_ids=to_json(list(waiting.values())))} if waiting else set()
    routed = [each.pk for each in signals if each.token not in waiting or waiting[each.token] in woken]
    BufferedSignal.objects.filter(pk__in=routed).update(routed=True)
    # Its wait_until ended while the save was being routed, and nothing will wait on that token again.
    if needless := [each.pk for each in signals if each.token.startswith(ROW_PREFIX) and each.token not in waiting]:
        BufferedSignal.objects.filter(pk__in=needless).delete()
    return len(woken)


def _relay(batch: Sequence[_Unrouted]) -> bool:
    """Turn broadcasts and saves into signals for the runs that they concern. True if there is more to route."""
    saves = {each.pk: each.token for each in batch if each.token.startswith(SAVED_PREFIX)}
    has_nudged = bool(saves) and watches.route(saves)
    topics = [each.pk for each in batch if each.token.startswith((TOPIC_PREFIX, FEED_PREFIX))]
    return broadcasts.route(topics) or has_nudged


def route_all() -> None:
    after = 0
    while after := route(after)[1]:
        pass
