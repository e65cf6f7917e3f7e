"""A pass with a long history may outlast its run's suspension, so that the next signal needs no replay.

Its run is suspended like any other, and any worker may take it. Nothing rests on the pass being kept.
"""

import json
from functools import partial

from django_durable import log
from django_durable.db import run_sql, sessions
from django_durable.replay import outcomes
from django_durable.replay.history import Entry
from django_durable.replay.passes import Pass
from django_durable.store.claims import Snapshot

# A shorter history is replayed in about a millisecond.
LONG = 200
# About what a checkpoint takes in memory, apart from its values.
_ENTRY_BYTES = 500


def pause(current: Pass, entry: Entry, note: str) -> bool:
    """`Pace.pause`, for a wait. True if the run has been claimed again since, and `entry` is as it now stands."""
    if not _may_linger(current):
        current.pace.pause(entry, note)
        return False
    suspension, history = outcomes.suspended(note, entry.wake_at), current.history
    with current.guarded():
        is_suspended = current.journal.try_write(run_sql.finish, [suspension.row(current.claim.lease)])
    if not is_suspended:
        current.stop(suspension)
    log.event(current.run, "%s", suspension.note)
    size = history.size + history.length * _ENTRY_BYTES
    if not current.runner.linger(current.claim, size, partial(_fits, current)):
        current.stop(outcomes.LET_GO)
    current.go_on()
    log.event(current.run, "resumed")
    current.take_room()
    with current.guarded():
        is_current = history.refresh_last(entry)
    if not is_current:
        current.stop(outcomes.HANDED_BACK)
    return True


def _may_linger(current: Pass) -> bool:
    """Not if the pass holds anything that a new one would set up again, or that should be let go of."""
    return (
        current.runner.keeps_passes
        and current.history.length >= LONG
        and not (current.pace.is_shared or current.wrapping or current.has_turns or current.run.mended)
        and all(map(sessions.is_plain, current.connections))
    )


def _fits(current: Pass, run: Snapshot) -> bool:
    """Whether a replay of the run as it is now would come to where the pass is."""
    return (
        (run.generation, run.version) == (current.run.generation, current.run.version)
        and not (run.crashes or run.cancelling or run.mended or run.was_blocked)
        and run.last is not None
        and run.last.position == current.history.length
        and json.loads(run.patches or "{}") == current.patches
    )
