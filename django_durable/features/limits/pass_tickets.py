"""The turns at limits that one pass takes. None is left behind, however the pass ends."""

import json
import time

from django.db import Error

from django_durable import db, instants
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
    """Each is known by its call."""

    def __init__(self, claim: Claim, runner: Runner) -> None:
        self._run, self._lease, self._runner = claim.run, claim.lease, runner
        self.found: dict[str, str] = dict(json.loads(claim.run.feature_columns[TICKETS] or "[]"))
        # Those that may be in a line, and those that the workflow's open steps stand there for.
        self.unused = {call for call, state in self.found.items() if state != "taken"}
        self.wanted: set[str] = set()
        # Those in use. For each that this pass began, when that was on the monotonic clock.
        self._taken: dict[str, float | None] = {}

    @property
    def in_use(self) -> set[str]:
        return set(self._taken)

    def take(self, write: FencedWrite, row: Row) -> bool:
        """From any thread. False if it has to wait, or the write could not be made now."""
        call, self._lease.has_limit_tickets = row["call"], True
        self.unused.add(call)
        if is_made := self._submit(write, [row]):
            is_first = call != WHOLE_RUN or self.found.get(call) != "taken"
            self._taken[call] = time.monotonic() if is_first else None
            self.unused.discard(call)
        return is_made

    def leave(self, *calls: str, of: LimitQueue | None = None) -> Error | None:
        """Those of them that are in use. It returns any fault of the database: they expire once the pass has ended."""
        # The next may be another of its branches. Left to the claimer, that would cost a replay for each step.
        write = tickets.leave_and_admit if of and self.unused - {WHOLE_RUN} else tickets.leave
        rows = [{**self._leaving(call), "of": of} for call in calls if call in self._taken]
        if rows and not self._submit(write, rows):
            try:
                with sessions.for_engine(db.connection()):
                    tickets.leave_when_unlocked(rows)
            except Error as error:
                faults.recover(error)
                return error
        return None

    def _leaving(self, call: str) -> Row:
        began = self._taken.pop(call)
        ago = began and (0 if clock.override else round((time.monotonic() - began) * instants.SECOND) - tickets.MARGIN)
        return {**self._lease.fence(), "call": call, "ago": ago and max(ago, 0)}

    def _submit(self, write: FencedWrite, rows: list[Row]) -> bool:
        try:
            with sessions.for_engine(db.connection()):
                self._runner.submit(self._lease, write, rows)
        except Error as error:
            faults.recover(error)
        return all(row.pop("made", False) for row in rows)

    def orphans(self, state: NextState) -> set[str]:
        """Those that the run would never use, and that would hold up their lines."""
        if state.continuation:
            return self.unused | ({WHOLE_RUN} & {*self._taken, *self.found})
        if state.status in ENDED:
            return self.unused | ({WHOLE_RUN} & (self.found.keys() - self._taken.keys()))
        if state.status == "pending":
            return set()
        if state.status == "suspended":
            return self.unused - {WHOLE_RUN} - self.wanted
        # Blocked before it began, it keeps its slot. But a share of a rate would be lost to the line for as long.
        rule = registry.workflows[self._run.workflow, self._run.version].limit
        return self.unused - ({WHOLE_RUN} if rule and rule.terms.concurrency else set())

    def close(self) -> None:
        self.leave(*self._taken)
        # So that this worker admits the next at once, whether or not it is notified.
        self._lease.due_again_at = 0


def tickets_of(current: Pass) -> PassTickets:
    """Return the pass's tickets."""
    if TICKETS not in current.feature_state:
        current.feature_state[TICKETS] = PassTickets(current.claim, current.runner)
    found: PassTickets = current.feature_state[TICKETS]
    return found


def has_tickets(current: Pass) -> bool:
    """Return whether the run has met a limit. Most have not, and pay nothing for limits."""
    return TICKETS in current.feature_state or current.run.feature_columns[TICKETS] not in (None, "[]")
