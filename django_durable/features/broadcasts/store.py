"""Topics. A sender buffers one signal. That is moved to the topic's log, and from there copied to each subscriber.

The router does both, in batches. A run that subscribes or waits does its own share first, so that what it hears
never depends on how far the router has come.
"""

from collections.abc import Collection, Sequence
from itertools import takewhile

from django.db.models import QuerySet, TextField
from django.db.models.functions import Cast, Length

from django_durable import db
from django_durable.db.dialects import to_json
from django_durable.features.broadcasts import statements
from django_durable.features.broadcasts.models import Broadcast, Subscriber
from django_durable.features.broadcasts.tokens import FEED_PREFIX, SUBSCRIBER_PREFIX, TOPIC_PREFIX, topic_token
from django_durable.payloads import Encoded
from django_durable.runs.run_model import Run
from django_durable.signals import signal_sql
from django_durable.signals.models import BufferedSignal

# What the router does for one topic at a time: messages that it logs or reads, and copies that it makes.
_MESSAGES, _COPIES, _COPIED_BYTES = 50, 500, 8 * 1024 * 1024
# Counted in copies: the work after which it goes back to claiming, and that of a few statements.
_WORK, _COST_OF_A_ROUND = 500, 20


def send(topic: str, payload: str, key: str | None) -> bool:
    """False if the key had been used on this topic."""
    sent = signal_sql.buffer(topic_token(TOPIC_PREFIX, topic), payload, key, topic=topic)
    if sent:
        db.notify()
    return sent


def subscribe(run_id: str, topic: str, now: int) -> str:
    """Returns the subscription's token. One that exists is left as it is. The caller holds the run's row."""
    token = topic_token(SUBSCRIBER_PREFIX, topic, run_id)
    if not Subscriber.objects.filter(token=token).exists():
        if _unlogged(topic).exists():
            _log_all(topic)
        # Copies for an earlier run of this id, made just as that was deleted.
        BufferedSignal.objects.filter(token=token).delete()
        heard = Broadcast.objects.newest_of(topic)
        Subscriber.objects.create(token=token, run_id=run_id, topic=topic, heard=heard, created_at=now)
    return token


def catch_up(tokens: Collection[str]) -> None:
    """Buffer on these subscriptions' tokens all that has been broadcast. The caller holds their run's row."""
    own = Subscriber.objects.filter(token__in=tokens)
    # In one order, so that two runs that wait on the same topics cannot deadlock.
    for topic, token, heard, dormant_since in sorted(own.values_list("topic", "token", "heard", "dormant_since")):
        if dormant_since or _unlogged(topic).exists() or heard < Broadcast.objects.newest_of(topic):
            # Until this commits, the router would take it for dormant and pass it by. So nothing is logged till then.
            _log_all(topic)
            own.filter(token=token).update(dormant_since=None)
            _copy([token], Broadcast.objects.newest_of(topic), routed=True)


def route(signals: Sequence[int]) -> bool:
    """The router's share, given the unrouted signals on topics' tokens that it holds. True if it got anywhere."""
    held: dict[tuple[str, bool], list[int]] = {}
    for pk, token, topic in BufferedSignal.objects.filter(pk__in=signals).values_list("pk", "token", "topic"):
        held.setdefault((str(topic), token.startswith(FEED_PREFIX)), []).append(pk)
    done = 0
    for (topic, are_reminders), pks in held.items():
        done += _feed(topic, pks) if are_reminders else _log_some(topic, pks)
        if done >= _WORK:
            break
    return done > 0


def _unlogged(topic: str) -> "QuerySet[BufferedSignal, int]":
    return BufferedSignal.objects.filter(token=topic_token(TOPIC_PREFIX, topic)).values_list("pk", flat=True)


def _log_all(topic: str) -> None:
    statements.lock_topic(topic, wait=True)
    _log(topic, list(_unlogged(topic)))


def _log_some(topic: str, held: Sequence[int]) -> int:
    """The router waits for no lock. It stops at a message that is not in its batch, and comes back."""
    if not statements.lock_topic(topic, wait=False):
        return 0
    signals = list(takewhile(set(held).__contains__, _unlogged(topic)[:_MESSAGES]))
    _log(topic, signals)
    return len(signals) * _COST_OF_A_ROUND


def _log(topic: str, signals: Sequence[int]) -> None:
    """The caller holds the topic's lock, so that its log's ids are committed in order."""
    newest = 0
    for place in signals:
        for token, payload, key, sent_at, _ in signal_sql.take(id=place):
            if key is None or signal_sql.keep_receipt(token=token, key=key):
                message = {"payload": Encoded(payload), "place": place, "sent_at": sent_at}
                newest = Broadcast.objects.create(topic=topic, **message).pk
    # A subscription that has not committed yet catches up when its run waits.
    if newest and Subscriber.objects.behind(topic, newest).exists():
        _remind_router(topic)


def _remind_router(topic: str) -> None:
    signal_sql.buffer(topic_token(FEED_PREFIX, topic), "null", topic=topic)
    db.notify()


def _feed(topic: str, reminders: Sequence[int]) -> int:
    """Hand some subscribers their next messages, and return the work done. A reminder stays while any is behind."""
    newest = Broadcast.objects.newest_of(topic)
    behind = Subscriber.objects.behind(topic, newest)
    free = behind.select_for_update(skip_locked=True).order_by("heard")
    least = free.values_list("heard", flat=True).first()
    if least is None:
        if behind.exists():
            return 0
        BufferedSignal.objects.filter(pk__in=reminders).delete()
        return _COST_OF_A_ROUND
    log = Broadcast.objects.filter(topic=topic, id__gt=least).order_by("id")
    sizes = dict(log.values_list("id", Length(Cast("payload", TextField())))[:_MESSAGES])
    until, room = max(sizes), min(_COPIES // len(sizes), _COPIED_BYTES // sum(sizes.values()))
    batch = dict(free.filter(heard__lt=until).values_list("token", "run")[: max(room, 1)])
    # Read once their rows are held, so that a run which was revived and has caught up is seen as unfinished.
    unfinished = set(Run.objects.filter(pk__in=batch.values()).unfinished().values_list("pk", flat=True))
    if ended := [token for token, run_id in batch.items() if run_id not in unfinished]:
        Subscriber.objects.filter(token__in=ended).update(dormant_since=db.now())
    _copy([token for token, run_id in batch.items() if run_id in unfinished], until, routed=False)
    # A new one comes after these copies, and after whatever others have sent meanwhile.
    BufferedSignal.objects.filter(pk__in=reminders).delete()
    if behind.exists():
        _remind_router(topic)
    return _COST_OF_A_ROUND + _WORK * len(batch) // max(room, 1)


def _copy(tokens: Sequence[str], until: int, *, routed: bool) -> None:
    statements.copy_broadcasts(tokens=to_json(tokens), until=until, routed=routed)
    Subscriber.objects.filter(token__in=tokens, heard__lt=until).update(heard=until)
