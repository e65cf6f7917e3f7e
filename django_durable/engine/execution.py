"""Runs one pass, from its claim to its stored outcome."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_durable import bounds, db, hooks, log
from django_durable.db import faults, sessions
from django_durable.definition.definitions import Definition
from django_durable.definition.parameters import Arguments
from django_durable.engine import error_sources, failures, guard, history, outcomes, stacks
from django_durable.engine.checks.stamps import Stamps
from django_durable.engine.hooks import LimitGates, PassHooks, WorkflowCaller
from django_durable.engine.journal import LeaseLost
from django_durable.engine.outcomes import BranchCancelled, Outcome, WorkflowSuspended
from django_durable.engine.passes import Pass
from django_durable.engine.runner import Runner
from django_durable.errors import FAILURES, PayloadError, StepError, first_line, message_of, printable, traceback_of
from django_durable.runs import claims, endings, run_sql
from django_durable.runs.leases import Claim, Lease, Snapshot
from django_durable.runs.run_model import ENDED, Run

_BRANCH_BYTES = 32 * 1024


def run_pass(claim: Claim, runner: Runner, wrappers: Sequence[BaseDatabaseWrapper] = ()) -> int:
    """Returns about how many bytes it held. `wrappers` are this thread's connections, if known."""
    run, wrappers = claim.run, wrappers or connections.all()
    if run.crashes:
        # A warning is printed at once, and this run may be about to kill its worker again.
        log.event(run, "taken over", level=logging.WARNING)
    else:
        log.event(run, "resumed" if run.last else "started")
    with runner.around_pass(claim):
        try:
            with runner.around_workflow(wrappers):
                current = Pass(claim, runner, wrappers)
                outcome = _decide(current)
        except BaseException:
            _abandon(claim)
            raise
        try:
            outcome = _store(current, outcome)
        except LeaseLost:
            outcome = outcomes.LEASE_LOST
        for each in hooks.of(PassHooks):
            each.after_pass(current)
        failures.report(current, outcome)
        if outcome.after_commit:
            outcome.after_commit()
    runner.after_pass(claim, outcome)
    return current.history.size + current.most_branches * _BRANCH_BYTES


def replay(run: Snapshot, prepare: Callable[[Pass], None] | None = None) -> Outcome:
    """Return what the run's next pass would come to before any new work. No step is run, and nothing is written.

    `prepare` is given the pass first, so that the caller can ask it to collect more.
    """
    claim = Claim(run, Lease(run.run_id, "", 0, 0, 0))
    current = Pass(claim, Runner(), connections.all(), replay_only=True)
    if prepare:
        prepare(current)
    return _decide(current)


def _decide(current: Pass) -> Outcome:
    run = current.run
    if run.crashes >= bounds.CRASHES and not current.replay_only:
        return outcomes.crashed_too_often(run)
    try:
        return failures.within_middleware(current, lambda: _on_own_stack(current))
    finally:
        # From here on, a context that the workflow leaked does no work.
        current.close()


def _on_own_stack(current: Pass) -> Outcome:
    decided: list[Outcome | None] = []
    stacks.Stack(lambda: decided.append(_run(current))).resume()
    if current.interruption is not None:
        raise current.interruption
    # A workflow that was stranded has left its outcome with the pass.
    outcome = decided[0] if decided else current.outcome
    assert outcome
    return outcome


def _run(current: Pass) -> Outcome | None:
    run = current.run
    try:
        with current.engine_queries():
            for each in hooks.of(PassHooks):
                each.before_replay(current)
            current.history = history.load(run, claimed=not current.replay_only, before_query=current.acquire_slot)
            text = run.input or Run.objects.encoded_input(run.run_id)
        outcome = _forward(current, current.workflow, text)
        failed = outcome.status == "failed" and (current.undo_steps or current.history.unused)
        # After a fault or a mismatch, the replay has not collected all of the undo steps.
        if failed or (current.journal.cancelling and outcome.status in (*ENDED, "suspended")):
            return _compensate(current, outcome)
        return outcome
    except WorkflowSuspended:
        return current.outcome


def _forward(current: Pass, workflow: Definition, text: str) -> Outcome:
    try:
        arguments = workflow.parameters.decode(text)
    except PayloadError as misfit:
        return outcomes.blocked(current.run, str(misfit))
    gates = hooks.only(LimitGates)
    if gates.applies_to_pass(current, workflow):
        _, error = _call(current, lambda: gates.enter_pass(current, workflow, text))
        if current.outcome:
            return current.outcome
        if error:
            return _limit_key_failed(current, error)
    result, error = _call(current, lambda: _call_workflow(current, workflow, arguments))
    if current.outcome and not current.outcome.continuation:
        return current.outcome
    if error and current.is_databases_fault(error):
        return current.dropped(error)
    unused = current.history.unused
    if unused and not (unused.kind == "undo" and (error or current.journal.cancelling)):
        ending = f"raises {_describe(error)}" if error else "returns."
        return current.mismatch(unused, "calls continue_as_new." if current.outcome else ending)
    if current.outcome:
        return outcomes.CANCELLED if current.journal.cancelling else current.outcome
    if not error:
        try:
            encoded = current.codec(workflow.result_codec).encode(result, workflow.about("result"))
            return Outcome("completed", status="completed", result=encoded, is_replayable=True)
        except PayloadError as refusal:
            error = refusal
    return _failed(current, error)


def _call_workflow(current: Pass, workflow: Definition, arguments: Arguments) -> Any:
    """Turn on the checks of workflow code, and call the workflow's function."""
    if workflow.code.findings:
        current.broke_rule("\n".join(map(str, workflow.code.findings)))
    if current.run.has_format_3_rules:
        current.stamps = Stamps(current.history, current.origin, workflow.code.digest)
    guard.begin(current)
    return hooks.only(WorkflowCaller).call(current, workflow, arguments)


def _failed(current: Pass, error: BaseException) -> Outcome:
    """Return the outcome for an error that has left the workflow, with the checkpoint that the error came from."""
    text = _describe(error)
    outcome = Outcome(f"failed: {first_line(text)}", status="failed", error=text, is_replayable=True)
    outcome.failed_position = current.position_behind(error)
    if outcome.failed_position is None:
        outcome.cause_position = error_sources.position_in_chain(error)
    outcome.cause = failures.original(error)
    return outcome


def _limit_key_failed(current: Pass, error: BaseException) -> Outcome:
    """The key function of the workflow's limit has failed. A run that has done work may have some to undo."""
    if current.is_databases_fault(error):
        return current.dropped(error)
    text, cause = _describe(error), failures.original(error)
    if current.history.length:
        return replace(outcomes.blocked(current.run, text), cause=cause)
    return Outcome(f"failed: {first_line(text)}", status="failed", error=text, cause=cause)


def _call(current: Pass, fn: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return fn(), None
    except WorkflowSuspended:
        return None, None
    except current.runner.interruptions:
        raise
    except (*FAILURES, BranchCancelled) as error:
        return None, error


def _compensate(current: Pass, failure: Outcome) -> Outcome:
    current.history.skip_to_undo()
    current.outcome, current.undoing = None, True
    for each in hooks.of(PassHooks):
        each.before_undo(current)
    for undo in reversed(current.undo_steps):
        try:
            undo()
        except StepError as error:
            reason = (
                f"An undo step failed, so compensation is incomplete. {first_line(str(error))}\n"
                f"Fix the cause and retry the run, or cancel it to skip the rest.\n\n{error.traceback}"
            )
            blocked = outcomes.blocked(current.run, reason, heals=False, failed_position=current.position_behind(error))
            return replace(blocked, cause=failures.original(error))
    if unused := current.history.unused:
        return current.mismatch(unused, "registers no such undo step.")
    return outcomes.CANCELLED if current.journal.cancelling else failure


def _describe(error: BaseException) -> str:
    name = "PayloadError" if isinstance(error, PayloadError) else type(error).__name__
    trace = error.traceback if isinstance(error, StepError) else traceback_of(error)
    return printable(f"{name}: {message_of(error)}\n\n{trace}").rstrip()


def _store(current: Pass, outcome: Outcome) -> Outcome:
    """The one place where outcomes are stored. It returns the one that was."""
    if outcome.status is None:
        return outcome
    claim, journal = current.claim, current.journal
    knew = journal.cancelling

    def store_locked() -> Outcome:
        stored = outcome if journal.cancelling == knew else outcomes.HANDED_BACK
        for each in hooks.of(PassHooks):
            each.on_outcome(current, stored)
        endings.finish(claim, stored, has_open=current.leaves_open or journal.cancelling)
        return stored

    quick = endings.is_one_row(claim, outcome, has_open=current.leaves_open)
    quick = quick and not any(each.writes_with_outcome(current, outcome) for each in hooks.of(PassHooks))
    if not (quick and journal.try_write(run_sql.finish, [outcome.row(claim.lease)])):
        with sessions.for_engine(db.connection()):
            outcome = journal.persist(store_locked)
    endings.after_finish(claim, outcome)
    return outcome


def _abandon(claim: Claim) -> None:
    """Something that is not an error, such as Ctrl-C, cut the pass short. Treat it as a crash, without the wait."""
    try:
        claims.expire(claim.lease)
    except Error as error:
        faults.recover(error)
