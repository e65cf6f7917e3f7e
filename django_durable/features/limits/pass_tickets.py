"""The limit tickets that one pass takes. None is left behind, however the pass ends."""

import json
import time

from django.db import Error

from django_durable import db, instants, waiting
from django_durable.db import clock, faults, sessions
from django_durable.definition import registry
from django_durable.definition.limit import LimitQueue
from django_durable.engine.passes import Pass
from django_durable.engine.runner import Runner
from django_durable.features.limits import tickets
from django_durable.features.limits.models import WHOLE_RUN
from django_durable.runs.endings import NextState
from django_durable.runs.leases import Claim
from django_durable.runs.run_model import ENDED
from django_durable.runs.run_sql import FencedWrite, Row

# The claim's column that has, as JSON, the call and the state of each of the run's tickets. It is also the key of the
# pass's `feature_state`.
TICKETS = "limit_tickets"


class PassTickets:
    """Tracks the tickets of one pass. Each ticket is identified by its `call`."""

    def __init__(self, claim: Claim, runner: Runner) -> None:
        self._run = claim.run
        self._lease = claim.lease
        self._runner = runner
        self.states_at_claim: dict[str, str] = dict(json.loads(claim.run.feature_columns[TICKETS] or "[]"))
        # The tickets that may be waiting or admitted, and have not been taken.
        self.unused = {call for call, state in self.states_at_claim.items() if state != "taken"}
        # The tickets that the workflow's open steps still need.
        self.wanted: set[str] = set()
        # The tickets in use, each with the time on the monotonic clock when this pass took it. The time is None if an
        # earlier pass took it first.
        self._taken: dict[str, float | None] = {}

    @property
    def in_use(self) -> set[str]:
        return set(self._taken)

    def take(self, write: FencedWrite, row: Row) -> bool:
        """Take a ticket by submitting `write`, from any thread.

        Return False if the ticket has to wait, or if the write could not be made now.
        """
        call = row["call"]
        self._lease.has_limit_tickets = True
        self.unused.add(call)
        is_made = self._submit(write, [row])
        if is_made:
            is_first = call != WHOLE_RUN or self.states_at_claim.get(call) != "taken"
            self._taken[call] = time.monotonic() if is_first else None
            self.unused.discard(call)
        return is_made

    def leave(self, *calls: str, queue: LimitQueue | None = None) -> Error | None:
        """Release the tickets of those `calls` that are in use. With `queue`, the next tickets may be admitted at once.

        A database error is returned, and not raised. The tickets then expire once the pass has ended.
        """
        # The next ticket may belong to another branch of this run. Leaving its admission to the claimer would cost a
        # replay for each step.
        should_admit = queue and self.unused - {WHOLE_RUN}
        write = tickets.leave_and_admit if should_admit else tickets.leave
        rows = [{**self._release_row(call), "limit_queue": queue} for call in calls if call in self._taken]
        if rows and not self._submit(write, rows):
            return _leave_when_unlocked(rows)
        return None

    def _release_row(self, call: str) -> Row:
        """Stop tracking a ticket as in use, and return the row that releases it.

        The row's "ago" is how long ago the start began to count against the rate, or None to leave the count as it is.
        """
        began = self._taken.pop(call)
        if not began:
            ago = began
        elif clock.override:
            ago = 0
        else:
            elapsed = round((time.monotonic() - began) * instants.SECOND)
            ago = max(elapsed - tickets.MARGIN, 0)
        return {**self._lease.fence(), "call": call, "ago": ago}

    def _submit(self, write: FencedWrite, rows: list[Row]) -> bool:
        """Submit the write through the runner, and return whether it was made for every row."""
        try:
            with sessions.for_engine(db.connection()):
                self._runner.submit(self._lease, write, rows)
        except Error as error:
            faults.recover(error)
        return all(row.pop("made", False) for row in rows)

    def orphans(self, state: NextState) -> set[str]:
        """Return the calls whose tickets the run would never use in its next state. They would hold up their queues."""
        if state.continuation:
            return self.unused | ({WHOLE_RUN} & {*self._taken, *self.states_at_claim})
        if state.status in ENDED:
            return self.unused | ({WHOLE_RUN} & (self.states_at_claim.keys() - self._taken.keys()))
        if state.status == "pending":
            return set()
        if state.status == "suspended":
            return self.unused - {WHOLE_RUN} - self.wanted
        # A run that is blocked before it began keeps its concurrency slot. Under a limit with only a rate it gives up
        # the ticket, or the queue would lose that share of the rate for as long as the run is blocked.
        rule = registry.workflows[self._run.workflow, self._run.version].limit
        return self.unused - ({WHOLE_RUN} if rule and rule.config.concurrency else set())

    def close(self) -> None:
        """Release every ticket that is still in use, at the end of the pass."""
        self.leave(*self._taken)
        # Make this worker admit the next ticket at once, whether or not it is notified.
        self._lease.due_again_at = 0


@waiting.blocking
def _leave_when_unlocked(rows: list[Row]) -> Error | None:
    try:
        with sessions.for_engine(db.connection()):
            tickets.leave_when_unlocked(rows)
    except Error as error:
        faults.recover(error)
        return error
    return None


def tickets_of(current: Pass) -> PassTickets:
    """Return the pass's tickets."""
    if TICKETS not in current.feature_state:
        current.feature_state[TICKETS] = PassTickets(current.claim, current.runner)
    found: PassTickets = current.feature_state[TICKETS]
    return found


def has_tickets(current: Pass) -> bool:
    """Return whether the run has met a limit. Most have not, and pay nothing for limits."""
    return TICKETS in current.feature_state or current.run.feature_columns[TICKETS] not in (None, "[]")
