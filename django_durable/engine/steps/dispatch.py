"""Sends a step to a cluster: the workers of a task queue, such as django-q2 or Celery.

The task carries only the run's id, the position and a dispatch id. The cluster claims the run with them and replays it
up to the step, so leases, fencing, retries and timeouts are the same as for a local step. A timer sends the task again
until one copy has been claimed; later copies find nothing to claim.
"""

import json
import logging
import secrets
from functools import partial

from django_durable import bounds, conf, instants, log
from django_durable.engine import outcomes
from django_durable.engine.history import Entry
from django_durable.engine.passes import Pass
from django_durable.engine.steps import cluster_backend
from django_durable.engine.steps.cluster_backend import Dispatch
from django_durable.errors import type_and_message
from django_durable.runs.leases import Snapshot

_LONGEST_WAIT = 3600 * instants.SECOND


def send(current: Pass, entry: Entry, cluster: str, timeout: float | None) -> None:
    """Record that the step waits for a cluster, and pause. The task is enqueued once the suspension is committed."""
    run = current.run
    sent = 0
    died = 0
    if entry.token:
        detail = json.loads(entry.detail or "")
        # Sending resets the run's own count of crashes, so the checkpoint keeps it.
        died = detail["died"]
        if current.claim.lease.crashes:
            died += 1
        else:
            sent = detail["sent"]
    else:
        entry.token = secrets.token_hex(16)
    has_crashed_too_often = died >= bounds.CRASHES
    detail = {"cluster": cluster, "sent": sent + 1, "died": 0 if has_crashed_too_often else died}
    entry.detail = current.waiting_detail(entry, detail)
    entry.wake_at = current.now() + min(instants.span(conf.get().lease) << min(sent, 20), _LONGEST_WAIT)
    current.record(entry, "waiting")
    if has_crashed_too_often:
        current.stop(outcomes.crashed_too_often(run))
    # Enqueue after the commit, or a quick cluster would find the run still leased.
    note = f"sends step {entry.name!r} to cluster {cluster!r} and waits"
    current.mode.pause(entry, note, partial(_enqueue, run, entry, cluster, timeout))


def _enqueue(run: Snapshot, entry: Entry, cluster: str, timeout: float | None) -> None:
    """Enqueue the task. A failure is only logged, since the step's timer sends the task again."""
    dispatch = Dispatch(cluster, (run.run_id, entry.position, entry.token or ""), timeout)
    try:
        cluster_backend.configured().send(dispatch)
    except Exception as error:
        reason = type_and_message(error)
        log.event(run, "could not reach cluster %r, and will try again: %s", cluster, reason, level=logging.ERROR)
