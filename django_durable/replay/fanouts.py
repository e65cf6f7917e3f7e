"""Brings the checkpoint of a ctx.map() up to date."""

from django_durable.payloads import dumps
from django_durable.replay.history import Entry
from django_durable.replay.passes import Pass
from django_durable.store import fanouts


def collect(current: Pass, entry: Entry, now: int) -> fanouts.Fanout:
    """The caller holds the run's row."""
    fanout = fanouts.collect(entry.run_id, entry.position, now)
    entry.name, entry.detail = fanout.name, dumps(fanout.progress)
    entry.result, entry.error = fanout.result, fanout.error
    current.record(entry, fanout.status)
    return fanout
