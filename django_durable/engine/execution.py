"""Runs one pass, from its claim to its stored outcome."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from django.db import Error

from django_durable import db, limits
from django_durable.db import faults, run_sql
from django_durable.definition import registry
from django_durable.definition.workflows import Workflow
from django_durable.engine import endings, fanout, log, outcomes
from django_durable.engine.attempts import FAILURES
from django_durable.engine.claims import Claim, history_of, is_fanned_out
from django_durable.engine.context import Context
from django_durable.engine.journal import Journal, LeaseLost, Runner
from django_durable.engine.outcomes import Outcome, WorkflowSuspended
from django_durable.engine.passes import Pass
from django_durable.errors import PayloadError, StepError, first_line, message_of, printable, traceback_of
from django_durable.models import Run
from django_durable.models.run import ENDED

_LEVELS = {"failed": logging.ERROR, "blocked": logging.ERROR}


def run_pass(claim: Claim, runner: Runner) -> None:
    journal = Journal(claim, runner)
    current = Pass(journal)
    log.event(claim, "taken over" if claim.crashes else "resumed" if claim.last else "started")
    try:
        outcome = _decide(current)
    except BaseException:
        _abandon(claim)
        raise
    try:
        outcome = _store(current, outcome)
    except LeaseLost:
        outcome = outcomes.LEASE_LOST
    level = _LEVELS.get(outcome.status or "", logging.WARNING if outcome.setbacks else logging.INFO)
    log.event(claim, "%s", outcome.note, level=level)
    if outcome.after_commit:
        outcome.after_commit()


def hand_back(claim: Claim, outcome: Outcome) -> None:
    """Give up a claim without a pass."""
    run_sql.finish([_row(claim, outcome)], aware=True)
    log.event(claim, "%s", outcome.note)


def replay(claim: Claim) -> Outcome:
    """What the run's next pass would come to before any new work. Nothing is run or written."""
    return _decide(Pass(Journal(claim, Runner()), replay_only=True))


def _decide(current: Pass) -> Outcome:
    claim = current.claim
    if claim.crashes >= limits.CRASHES and not current.replay_only:
        return outcomes.crashed_too_often(claim)
    tracer = sys.gettrace()
    try:
        with current.guarded():
            if is_fanned_out(claim) and not (current.replay_only or claim.cancelling):
                fanout.collect(current)
            current.history = history_of(claim)
            text = claim.input or Run.objects.encoded_input(claim.run_id)
        outcome = _forward(current, registry.workflows[claim.workflow, claim.version], text)
        failed = outcome.status == "failed" and (current.undo_steps or current.unused)
        # After a fault or a mismatch, the replay has not collected all of the undo steps.
        if failed or (claim.cancelling and outcome.status in (*ENDED, "suspended")):
            return _compensate(current, outcome)
        return outcome
    except WorkflowSuspended:
        assert current.outcome
        return current.outcome
    finally:
        # From here on, a context that the workflow leaked does no work.
        current.outcome = current.outcome or outcomes.REPLAYED
        if sys.gettrace() is not tracer:
            sys.settrace(tracer)


def _forward(current: Pass, workflow: Workflow[Any], text: str) -> Outcome:
    try:
        arguments = workflow._arguments(text)
    except PayloadError as misfit:
        return outcomes.blocked(current.claim, str(misfit))
    result, error = _call(lambda: workflow(Context(current), *arguments))
    if current.outcome and not current.outcome.restart:
        return current.outcome
    if error and db.is_outage(error):
        return outcomes.dropped(current.claim, error)
    unused = current.unused
    if unused and not (unused.kind == "undo" and (error or current.claim.cancelling)):
        ending = f"raises {_describe(error)}" if error else "returns."
        return current.mismatch(unused, "calls continue_as_new." if current.outcome else ending)
    if current.outcome:
        return outcomes.CANCELLED if current.claim.cancelling else current.outcome
    if not error:
        try:
            encoded = workflow._result_codec.round_trip(result, workflow._about("result"))[0]
            return Outcome("completed", "completed", result=encoded)
        except PayloadError as refusal:
            error = refusal
    error_text = _describe(error)
    position = current.position_behind(error)
    return Outcome("failed", f"failed: {first_line(error_text)}", error=error_text, failed_position=position)


def _call(fn: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return fn(), None
    except WorkflowSuspended:
        return None, None
    except FAILURES as error:
        return None, error


def _compensate(current: Pass, failure: Outcome) -> Outcome:
    claim = current.claim
    # A cancel stops the replay at a position that may or may not have a checkpoint.
    current.position = max(current.recorded, sum(entry.kind != "undo" for entry in current.history))
    current.outcome, current.undoing = None, True
    for undo in reversed(current.undo_steps):
        try:
            undo()
        except StepError as error:
            reason = (
                f"An undo step failed, so compensation is incomplete. {first_line(str(error))}\n"
                f"Fix the cause and retry the run, or cancel it to skip the rest.\n\n{error.traceback}"
            )
            return outcomes.blocked(claim, reason, heals=False, failed_position=current.position)
    if unused := current.unused:
        return current.mismatch(unused, "registers no such undo step.")
    return outcomes.CANCELLED if claim.cancelling else failure


def _describe(error: BaseException) -> str:
    name = "PayloadError" if isinstance(error, PayloadError) else type(error).__name__
    trace = error.traceback if isinstance(error, StepError) else traceback_of(error)
    return printable(f"{name}: {message_of(error)}\n\n{trace}").rstrip()


def _store(current: Pass, outcome: Outcome) -> Outcome:
    """The one place where outcomes are stored. It returns the one that was."""
    if outcome.status is None:
        return outcome
    claim, journal = current.claim, current.journal
    ends = outcome.status in ENDED
    alone = not (outcome.restart or (ends and (claim.parent_id or current.opened_approval)))
    knew = claim.cancelling

    def store_locked() -> Outcome:
        stored = outcome if claim.cancelling == knew else outcomes.HANDED_BACK
        run_sql.finish([_row(claim, stored)], aware=True)
        if stored.restart:
            endings.restart(claim.run_id, *stored.restart)
        elif stored.status in ENDED:
            if current.opened_approval or claim.cancelling:
                endings.close_open([claim.run_id], db.now())
            if claim.parent_id:
                endings.tell_parent(claim.run_id)
        return stored

    if not (alone and journal.try_write(run_sql.finish, _row(claim, outcome))):
        outcome = journal.persist(store_locked)
    if outcome.status in ENDED or (outcome.status == "blocked" and not claim.was_blocked):
        endings.announce([claim.run_id], blocked=outcome.status == "blocked")
    elif outcome.status == "pending":
        db.notify()
    return outcome


def _row(claim: Claim, outcome: Outcome) -> run_sql.Row:
    return {
        "run_id": claim.run_id,
        "lease": claim.lease,
        "status": outcome.status,
        "result": outcome.result,
        "error": outcome.error,
        "wake_at": outcome.due_at,
        "due_in": outcome.due_in,
        "setbacks": outcome.setbacks,
        "failed_position": outcome.failed_position,
    }


def _abandon(claim: Claim) -> None:
    """Something that is not an error, such as Ctrl-C, cut the pass short. Treat it as a crash, without the wait."""
    try:
        run_sql.renew([{**claim.renewal(), "span": 0}], aware=True)
    except Error:
        faults.recover()
