"""Keeps a pass with a long history in memory while its run is suspended, so that the next signal needs no replay.

The run is suspended like any other, and any worker may claim it. Correctness never depends on the cache.
"""

from functools import partial

from django_durable import hooks, log
from django_durable.db import sessions
from django_durable.engine import outcomes
from django_durable.engine.history import Entry
from django_durable.engine.hooks import PassHooks
from django_durable.engine.outcomes import Outcome
from django_durable.engine.passes import Pass
from django_durable.runs import run_sql
from django_durable.runs.leases import Snapshot

# The fewest checkpoints for which a pass is cached. A shorter history is replayed in about a millisecond.
MIN_CHECKPOINTS = 200
# A checkpoint among branches takes about as long to replay as this many others.
_BRANCH_COST = 10
# About what a checkpoint takes in memory apart from its values, what an open branch takes, and what the pass takes.
_ENTRY_BYTES = 500
BRANCH_BYTES = 15 * 1024
_PASS_BYTES = 64 * 1024
# A value is held as text, and often by the workflow too, which takes more room.
_VALUE_FACTOR = 3


def pause(current: Pass, entry: Entry, note: str) -> bool:
    """Pause a wait as `mode.pause` does, but keep the pass in memory if possible.

    Return True if the pass was cached and its run has been claimed again. `entry` has then been reloaded.
    """
    if current.mode.in_branches or not may_cache(current):
        current.mode.pause(entry, note)
        return False
    suspend(current, outcomes.suspended(note, entry.wake_at))
    with current.engine_queries():
        is_current = current.history.refresh_last(entry)
    if not is_current:
        current.stop(outcomes.HANDED_BACK)
    return True


def suspend(current: Pass, suspension: Outcome, open_branches: int = 0) -> None:
    """Store the suspension, and return once the run has been claimed again. End the pass if it cannot go on then."""
    lease = current.claim.lease
    history = current.history
    with current.engine_queries():
        is_suspended = current.journal.try_write(run_sql.finish, [suspension.row(lease)])
    if not is_suspended:
        current.stop(suspension)
    log.event(current.run, "%s", suspension.note)
    size = _PASS_BYTES + _VALUE_FACTOR * history.size + history.length * _ENTRY_BYTES + open_branches * BRANCH_BYTES
    if not current.runner.cache_pass(current.claim, size, partial(_can_resume, current, lease.token)):
        current.stop(outcomes.EVICTED)
    current.begin_claim()
    log.event(current.run, "resumed")


def may_cache(current: Pass) -> bool:
    """Return whether the pass is worth caching, and holds nothing that has to be released or set up again."""
    replay_cost = current.history.length * (_BRANCH_COST if current.mode.in_branches else 1)
    return (
        current.runner.caches_passes
        and replay_cost >= MIN_CHECKPOINTS
        and not (current.middleware or current.run.rewind_state)
        and all(each.may_cache(current) for each in hooks.of(PassHooks))
        and all(map(sessions.is_plain, current.connections))
    )


def _can_resume(current: Pass, lease_token: str, run: Snapshot) -> bool:
    """Return whether a replay of the run, as it is now, would reach the point where the cached pass is."""
    return (
        (run.generation, run.version, run.suspended_by) == (current.run.generation, current.run.version, lease_token)
        and not (run.crashes or run.cancelling or run.rewind_state or run.was_blocked)
        and run.last is not None
        and run.last.position == current.history.length
    )
