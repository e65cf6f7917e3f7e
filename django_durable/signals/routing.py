"""The router, which wakes the runs that wait for newly buffered signals."""

from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

from django_durable import hooks
from django_durable.db import locking
from django_durable.db.dialects import to_json
from django_durable.signals import restarts, signal_sql
from django_durable.signals.models import BufferedSignal, SignalWaiter
from django_durable.signals.token_prefixes import TokenPrefix

_BATCH = 500
# Where to go on from, when routing has itself buffered signals.
_FROM_THE_START = -1


class _Unrouted(NamedTuple):
    pk: int
    token: str
    has_key: bool
    restarts: str | None


def route(after: int = 0) -> tuple[int, int]:
    """Wake the waiters of one batch of new signals; the runs take the signals themselves.

    Returns how many runs were woken, and where to go on from (0 at the end). A signal whose run is locked
    stays unrouted, for the next round.
    """
    with locking.engine_transaction():
        batch = list(starmap(_Unrouted, signal_sql.unrouted(after=after, limit=_BATCH)))
        if keyed := [each.pk for each in batch if each.has_key]:
            BufferedSignal.objects.filter(pk__in=keyed).repeats().delete()
        relayed = tuple(prefix for each in hooks.of(TokenPrefix) if each.is_relayed for prefix in each.prefixes)
        signals = [each for each in batch if not each.token.startswith(relayed)]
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
    # Such a signal's wait ended while the signal was being routed, and nothing will wait on its token again.
    single_use = tuple(prefix for each in hooks.of(TokenPrefix) if each.needs_waiter for prefix in each.prefixes)
    needless = [each.pk for each in signals if each.token.startswith(single_use) and each.token not in waiting]
    if needless:
        BufferedSignal.objects.filter(pk__in=needless).delete()
    return len(woken)


def _relay(batch: Sequence[_Unrouted]) -> bool:
    """Give features the signals that they turn into signals for runs. Return whether there is more to route."""
    has_more = False
    for rules in hooks.of(TokenPrefix):
        if rules.is_relayed:
            own = {each.pk: each.token for each in batch if each.token.startswith(rules.prefixes)}
            if own and rules.relay(own):
                has_more = True
    return has_more


def route_all() -> None:
    after = 0
    while after := route(after)[1]:
        pass
