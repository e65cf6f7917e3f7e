"""The sender's side of a signal: deliver it at once, or buffer it."""

from typing import NamedTuple

from django.db.models import QuerySet

from django_durable import db
from django_durable.signals import signal_sql
from django_durable.signals.models import BufferedSignal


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


def discard_signals(signals: QuerySet[BufferedSignal]) -> None:
    """Delete those of them that no run is about to take."""
    with db.transaction():
        BufferedSignal.objects.discardable().filter(pk__in=signals.values("pk")).delete()
