"""Runs one pass, from its claim to its stored outcome."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from django.conf import settings
from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.urls import set_script_prefix

from django_durable import bounds, conf, db, hooks, lifecycle, log, waiting
from django_durable.db import columns, faults, sessions
from django_durable.definition.definitions import Definition
from django_durable.definition.parameters import Arguments
from django_durable.engine import error_sources, failures, guard, history, outcomes, pass_cache, stacks, tenant_scope
from django_durable.engine.checks.stamps import Stamps
from django_durable.engine.hooks import LimitGates, PassHooks, WorkflowCaller
from django_durable.engine.journal import LeaseLost
from django_durable.engine.outcomes import BranchCancelled, Outcome, WorkflowSuspended
from django_durable.engine.passes import Pass
from django_durable.engine.runner import Runner
from django_durable.errors import FAILURES, PayloadError, StepError, first_line
from django_durable.runs import claims, endings, run_sql
from django_durable.runs.leases import Claim, Lease, Snapshot
from django_durable.runs.run_model import ENDED, Run


def run_pass(claim: Claim, runner: Runner, wrappers: Sequence[BaseDatabaseWrapper] = ()) -> int:
    """Run one pass of a claimed run and store its outcome. Return about how many bytes of memory the pass held.

    `wrappers` are this thread's connections, if the caller knows them.
    """
    run = claim.run
    wrappers = wrappers or connections.all()
    if settings.FORCE_SCRIPT_NAME:
        # Django sets the prefix of reverse() only in the main thread and for requests.
        set_script_prefix(settings.FORCE_SCRIPT_NAME)
    if run.crashes:
        # Log a warning, which is printed at once, because this run may be about to kill its worker again.
        log.event(run, "taken over", level=logging.WARNING)
    else:
        log.event(run, "resumed" if run.last else "started")
    with runner.around_pass(claim), log.own_sentry_scope():
        try:
            with runner.around_workflow(wrappers):
                current = Pass(claim, runner, wrappers)
                runner.note_pass(current)
                outcome = _run_in_middleware(current)
        except BaseException:
            _expire_lease(claim)
            raise
        if _is_routine(outcome) and _try_shared_commit(current, outcome):
            after_storing(current, outcome)
        else:
            outcome = _store_and_report(current, outcome)
    runner.after_pass(claim, outcome)
    return current.history.size + current.most_branches * pass_cache.BRANCH_BYTES


def replay(run: Snapshot, prepare: Callable[[Pass], None] | None = None) -> Outcome:
    """Replay the history, and return the outcome that is reached before any new work. Run no step, and write nothing.

    `prepare` is called with the pass first, so that the caller can ask the pass to collect extra information.
    """
    claim = Claim(run, Lease(run.run_id, "", 0, 0, 0))
    current = Pass(claim, Runner(), connections.all(), replay_only=True)
    if prepare:
        prepare(current)
    return _run_in_middleware(current)


def _run_in_middleware(current: Pass) -> Outcome:
    """Run the pass inside the middleware, and return its outcome without storing it."""
    run = current.run
    if run.crashes >= bounds.CRASHES and not current.replay_only:
        return outcomes.crashed_too_often(run)
    try:
        if conf.get().tenancy is None:
            return failures.within_middleware(current, lambda: _run_in_greenlet(current))
        with tenant_scope.around_pass(current):
            return failures.within_middleware(current, lambda: _run_in_greenlet(current))
    except WorkflowSuspended:
        # A middleware has made a query where it cannot, or the tenant could not be activated.
        assert current.outcome
        return current.outcome
    finally:
        # From here on, a `ctx` that the workflow leaked does no work.
        current.close()


def _run_in_greenlet(current: Pass) -> Outcome:
    """Run the pass in a greenlet, which can be abandoned if the workflow refuses to unwind."""
    decided: list[Outcome | None] = []
    stacks.Stack(lambda: decided.append(_run_and_compensate(current))).resume()
    if current.interruption is not None:
        raise current.interruption
    # An abandoned greenlet returns nothing, so its outcome is read from the pass.
    outcome = decided[0] if decided else current.outcome
    assert outcome
    return outcome


def _run_and_compensate(current: Pass) -> Outcome | None:
    """Load the history, run the workflow, and then run its undo steps if it failed or is being cancelled."""
    run = current.run
    try:
        with current.engine_queries():
            for each in hooks.of(PassHooks):
                each.before_replay(current)
            current.history = history.load(run, claimed=not current.replay_only)
            text = columns.from_column(run.input) or waiting.call_blocking(Run.unscoped.encoded_input, run.run_id)
        outcome = _run_workflow(current, current.workflow, text)
        if outcome.status == "completed" and current.is_past_deadline:
            # The next pass fails the run, as a worker's periodic job would have.
            return outcomes.HANDED_BACK
        has_failure_to_undo = outcome.status == "failed" and (current.undo_steps or current.history.unused)
        # Other statuses follow a fault or a mismatch, when the replay has not collected all of the undo steps.
        has_cancel_to_undo = current.journal.cancelling and outcome.status in (*ENDED, "suspended")
        if has_failure_to_undo or has_cancel_to_undo:
            return _compensate(current, outcome)
        if columns.is_large(outcome.result) and not current.replay_only:
            with current.engine_queries():
                outcome.result = current.journal.upload(outcome.result)
        return outcome
    except WorkflowSuspended:
        return current.outcome


def _run_workflow(current: Pass, workflow: Definition, text: str) -> Outcome:
    """Decode the input, wait for the workflow's limit, call the workflow, and turn its ending into an outcome."""
    try:
        arguments = workflow.parameters.decode(text)
    except PayloadError as decode_error:
        return outcomes.blocked(current.run, str(decode_error))
    gates = hooks.only(LimitGates)
    if gates.applies_to_pass(current, workflow):
        _, error = _call_and_catch(current, lambda: gates.enter_pass(current, workflow, text))
        if current.outcome:
            return current.outcome
        if error:
            return _limit_key_failed(current, error)
    result, error = _call_and_catch(current, lambda: _call_workflow(current, workflow, arguments))
    if current.outcome and not current.outcome.continuation:
        return current.outcome
    continuation = current.outcome
    if error and current.is_databases_fault(error):
        return current.dropped(error)
    unused = current.history.unused
    will_compensate = error or current.journal.cancelling
    if unused and not (unused.kind == "undo" and will_compensate):
        ending = f"raises {failures.describe(error)}" if error else "returns."
        return current.mismatch(unused, "calls continue_as_new." if continuation else ending)
    if continuation:
        return outcomes.CANCELLED if current.journal.cancelling else continuation
    if not error:
        try:
            encoded = current.codec(workflow.result_codec).encode(result, workflow.about("result"))
            return Outcome("completed", status="completed", result=encoded, is_replayable=True)
        except PayloadError as encode_error:
            error = encode_error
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
    text = failures.describe(error)
    outcome = Outcome(f"failed: {first_line(text)}", status="failed", error=text, is_replayable=True)
    outcome.failure_cause = failures.cause_digest(error)
    outcome.failed_position = current.position_behind(error)
    if outcome.failed_position is None:
        outcome.cause_position = error_sources.position_in_chain(error)
    outcome.cause = failures.original(error)
    return outcome


def _limit_key_failed(current: Pass, error: BaseException) -> Outcome:
    """Return the outcome for an error in the key function of the workflow's limit.

    A run that has checkpoints is blocked instead of failed, because it may have work to undo.
    """
    if current.is_databases_fault(error):
        return current.dropped(error)
    text = failures.describe(error)
    cause = failures.original(error)
    if current.history.length:
        return replace(outcomes.blocked(current.run, text), cause=cause)
    return Outcome(f"failed: {first_line(text)}", status="failed", error=text, cause=cause)


def _call_and_catch(current: Pass, fn: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    """Call `fn`, and return its result and its error. Both are None if the pass was stopped."""
    try:
        return fn(), None
    except WorkflowSuspended:
        return None, None
    except (*FAILURES, BranchCancelled) as error:
        return None, error


def _compensate(current: Pass, failure: Outcome) -> Outcome:
    """Run the undo steps, newest first. Return the final outcome, which is "blocked" if an undo step fails."""
    current.history.skip_to_undo()
    current.outcome = None
    current.undoing = True
    for each in hooks.of(PassHooks):
        each.before_undo(current)
    for undo in reversed(current.undo_steps):
        try:
            undo()
        except StepError as error:
            reason = (
                f"An undo step failed, so compensation is incomplete. {first_line(str(error))}\n"
                "Fix the cause and retry the run. To skip the rest, cancel it without its undo steps.\n\n"
                f"{error.traceback}"
            )
            blocked = outcomes.blocked(current.run, reason, heals=False, failed_position=current.position_behind(error))
            return replace(blocked, cause=failures.original(error))
    unused = current.history.unused
    if unused:
        return current.mismatch(unused, "registers no such undo step.")
    return outcomes.CANCELLED if current.journal.cancelling else failure


def _is_routine(outcome: Outcome) -> bool:
    """Return whether nothing has to be sent once the outcome is stored."""
    has_receivers = outcome.status == "completed" and lifecycle.run_ended.has_listeners(Run)
    return outcome.status in ("completed", "suspended") and not (outcome.after_commit or has_receivers)


def _try_shared_commit(current: Pass, outcome: Outcome) -> bool:
    """Store the outcome in a commit that other passes share, if possible. Return whether it was stored."""
    claim = current.claim
    if not endings.can_share_commit(claim, outcome, has_open=current.leaves_open):
        return False
    if any(each.writes_with_outcome(current, outcome) for each in hooks.of(PassHooks)):
        return False
    return current.journal.try_write(run_sql.finish, [outcome.row(claim.lease)])


@waiting.blocking
def _store_and_report(current: Pass, outcome: Outcome) -> Outcome:
    """Store the outcome and do all that follows from it. Return what was stored."""
    try:
        outcome = store_outcome(current, outcome)
    except LeaseLost:
        outcome = outcomes.LEASE_LOST
    after_storing(current, outcome)
    return outcome


def after_storing(current: Pass, outcome: Outcome) -> None:
    for each in hooks.of(PassHooks):
        each.after_pass(current)
    failures.report(current, outcome)
    if outcome.after_commit:
        outcome.after_commit()


def store_outcome(current: Pass, outcome: Outcome) -> Outcome:
    """Store the outcome, and return what was stored.

    If a cancel has arrived that the pass did not know of, the run is handed back instead.
    """
    if outcome.status is None:
        return outcome
    is_handed_back = outcome.status == "pending" and not (outcome.failed_passes or outcome.continuation)
    if is_handed_back:
        outcome = replace(outcome, failed_passes=current.failed_passes_to_keep)
    claim = current.claim
    journal = current.journal
    was_cancelling = journal.cancelling

    def store_locked() -> Outcome:
        stored = outcome if journal.cancelling == was_cancelling else outcomes.HANDED_BACK
        for each in hooks.of(PassHooks):
            stored = each.final_outcome(current, stored)
        for each in hooks.of(PassHooks):
            each.on_outcome(current, stored)
        endings.finish(claim, stored, has_open=current.leaves_open or journal.cancelling)
        return stored

    # `run_pass` has already tried a shared commit for a routine outcome.
    if _is_routine(outcome) or not _try_shared_commit(current, outcome):
        with sessions.for_engine(db.connection()):
            outcome = journal.persist(store_locked)
    endings.after_finish(claim, outcome)
    return outcome


@waiting.blocking
def _expire_lease(claim: Claim) -> None:
    """Expire the lease after an interruption such as Ctrl-C. This counts as a crash, but the run is due at once."""
    try:
        claims.expire(claim.lease)
    except Error as error:
        faults.recover(error)
