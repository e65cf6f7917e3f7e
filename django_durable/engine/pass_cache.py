"""A pass with a long history may outlast its run's suspension, so that the next signal needs no replay.

Its run is suspended like any other, and any worker may take it. Nothing rests on the pass being kept.
"""

import json
from functools import partial

from django_durable import hooks, log
from django_durable.db import sessions
from django_durable.engine import outcomes
from django_durable.engine.history import Entry
from django_durable.engine.hooks import PassHooks
from django_durable.engine.passes import Pass
from django_durable.runs import run_sql
from django_durable.runs.leases import Snapshot

# A shorter history is replayed in about a millisecond.
LONG = 200
# About what a checkpoint takes in memory, apart from its values.
_ENTRY_BYTES = 500


def pause(current: Pass, entry: Entry, note: str) -> bool:
    """`Pace.pause`, for a wait. True if the run has been claimed again since, and `entry` is as it now stands."""
    if not _may_cache(current):
        current.mode.pause(entry, note)
        return False
    suspension, history = outcomes.suspended(note, entry.wake_at), current.history
    with current.engine_queries():
        is_suspended = current.journal.try_write(run_sql.finish, [suspension.row(current.claim.lease)])
    if not is_suspended:
        current.stop(suspension)
    log.event(current.run, "%s", suspension.note)
    size = history.size + history.length * _ENTRY_BYTES
    if not current.runner.cache_pass(current.claim, size, partial(_fits, current)):
        current.stop(outcomes.LET_GO)
    current.begin_claim()
    log.event(current.run, "resumed")
    current.acquire_slot()
    with current.engine_queries():
        is_current = history.refresh_last(entry)
    if not is_current:
        current.stop(outcomes.HANDED_BACK)
    return True


def _may_cache(current: Pass) -> bool:
    """Not if the pass holds anything that a new one would set up again, or that should be let go of."""
    return (
        current.runner.keeps_passes
        and current.history.length >= LONG
        and not (current.mode.in_branches or current.middleware or current.run.rewind_state)
        and all(each.may_cache(current) for each in hooks.of(PassHooks))
        and all(map(sessions.is_plain, current.connections))
    )


def _fits(current: Pass, run: Snapshot) -> bool:
    """Whether a replay of the run as it is now would come to where the pass is."""
    return (
        (run.generation, run.version) == (current.run.generation, current.run.version)
        and not (run.crashes or run.cancelling or run.rewind_state or run.was_blocked)
        and run.last is not None
        and run.last.position == current.history.length
        and json.loads(run.patches or "{}") == current.patches
    )
