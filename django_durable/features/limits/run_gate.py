"""A limited workflow's passes begin here. However a run has become due, it does no work without its turn."""

from collections.abc import Collection, Sequence

from django_durable.definition import registry
from django_durable.definition.definitions import Definition
from django_durable.definition.limit import LimitQueue
from django_durable.engine.outcomes import CANCELLED, Outcome
from django_durable.engine.passes import Pass
from django_durable.errors import ConfigError
from django_durable.features.limits import tickets
from django_durable.features.limits.models import WHOLE_RUN
from django_durable.features.limits.pass_tickets import has_tickets, tickets_of
from django_durable.runs.run_sql import Row


def row_for(current: Pass, call: str, line: LimitQueue | None = None) -> Row:
    """What asks for a call's turn. Without its `line` it can only take one that it has."""
    asked = tickets.request(line, current.run.priority) if line else {}
    return {**asked, **current.claim.lease.fence(), "call": call, "aware": current.journal.cancelling}


def enter(current: Pass, workflow: Definition, input: str) -> None:
    """Returns once the run has its turn. It raises ConfigError if the limit's key function does, or it never could."""
    run, found = current.run, tickets_of(current).found
    if current.replay_only:
        return
    if run.cancelling and not run.last and found.get(WHOLE_RUN) != "taken":
        # It has not begun, so there is nothing to undo.
        current.stop(CANCELLED)
    if workflow.limit and workflow.limit.terms.rate:
        # Or runs that had each begun in their turn could come to their first steps all at once.
        current.acquire_slot()
    if WHOLE_RUN in found and tickets_of(current).take(tickets.start, row_for(current, WHOLE_RUN)):
        return
    if (line := workflow.line_for(input)) is None:
        # The limit has been taken out of the code.
        give_up(current, [WHOLE_RUN])
        return
    if run.parent_id and WHOLE_RUN not in found:
        # Its key was checked when it was started, but `continue_as_new` can give it another.
        refuse_held(current, [line], f"The child run {run.run_id!r}", run.parent_id)
    with current.engine_queries(), current.journal.fenced():
        may_go = tickets.stand_in_line(row := row_for(current, WHOLE_RUN, line))
    if not may_go:
        current.stop(Outcome(f"waits for {line}", status="pending"))
    if not tickets_of(current).take(tickets.start, row):
        current.stop(Outcome(f"is about to have its turn at {line}", status="pending", due_in=tickets.MARGIN))


def give_up(current: Pass, calls: Collection[str]) -> None:
    """Turns that no step is using."""
    if calls:
        with current.engine_queries(), current.journal.fenced():
            tickets.drop([current.run.run_id], calls)
        tickets_of(current).unused.difference_update(calls)


def turn_back(current: Pass) -> None:
    """Before the undo steps. The other steps' turns would hold up their lines meanwhile, and perhaps those too."""
    if not has_tickets(current) or current.replay_only:
        return
    own = tickets_of(current)
    own.wanted.clear()
    own.leave(*(own.in_use - {WHOLE_RUN}))
    give_up(current, {call for call in own.unused - {WHOLE_RUN} if not call.startswith("undo ")})


def refuse_held(current: Pass, lines: Sequence[LimitQueue], who: str, within: str | None = None) -> None:
    """`who` would wait for a slot that is freed only once it has ended. It is `within` this run, or the one given."""
    if not (lines and lines[0].terms.concurrency and (current.run.parent_id or has_tickets(current))):
        return
    if not any(each.limit and each.limit.name == lines[0].name for each in registry.workflows.values()):
        return
    with current.engine_queries():
        held = tickets.lines_held_by_family(within or current.run.run_id)
    for line in lines:
        if line.id in held:
            raise ConfigError(
                f"{who} is under {line}, which run {held[line.id]!r} holds until it ends, so it could wait for ever. "
                "Give it a limit or a key of its own."
            )
