"""Runs a step call: replays its recorded outcome, or makes attempts until there is one."""

import inspect
import json
import logging
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from django_durable import bounds, hooks, instants, log, waiting
from django_durable.db import faults
from django_durable.definition import celery_tasks
from django_durable.definition.limit import LimitQueue
from django_durable.definition.retry_after import delays_asked_by
from django_durable.definition.steps import StepOptions, arguments_of, is_django_task, name_of, options_of
from django_durable.definition.workflows import Workflow
from django_durable.durations import Delay
from django_durable.engine import failures, guard, outcomes, tenant_scope
from django_durable.engine.checks.outlines import SCALARS
from django_durable.engine.checks.step_inputs import inputs_of
from django_durable.engine.history import Entry
from django_durable.engine.hooks import LimitGates, StepGate
from django_durable.engine.journal import LeaseLost, PossibleDeadlock
from django_durable.engine.middleware_stack import MiddlewareError
from django_durable.engine.mismatches import describe_position
from django_durable.engine.passes import Pass
from django_durable.engine.runner import StepCall
from django_durable.engine.steps import abandoned_attempts, attempt_log, dispatch, watched_inputs
from django_durable.engine.steps.attempts import Attempt
from django_durable.engine.steps.watched_inputs import WatchedInputs
from django_durable.errors import (
    FAILURES,
    ConfigError,
    PayloadError,
    StepConfigError,
    StepError,
    StepPayloadError,
    dotted_name,
    message_of,
    printable,
    traceback_of,
    type_and_message,
)
from django_durable.payloads import Codec, annotation_of, codec_for, dumps, to_plain_json
from django_durable.runs.checkpoint_model import SETTLED
from django_durable.runs.run_model import Run

# A step that raises one of these errors fails with a StepError that is also of that type.
_STEP_ERROR_CLASSES = {dotted_name(PayloadError): StepPayloadError, dotted_name(ConfigError): StepConfigError}
# Seconds to wait before trying again to take a limit ticket that was locked.
_LOCK_RETRY_SECONDS = 0.005
# Creates an attempt. If the step has a limit, the argument is called just before the attempt, to ask if it may begin.
NewAttempt = Callable[[Callable[[], bool] | None], Attempt]


class StepPlan(NamedTuple):
    """What the engine works out once about a step's function."""

    name: str
    options: StepOptions
    codec: Codec
    # The function is defined at the top of a module or a class, so only its arguments can come from the workflow.
    is_plain_function: bool
    # The step's checkpoint is tied to its arguments, and the step must not change them.
    is_checked: bool = True
    # The message of the ConfigError with which the step fails, in place of running.
    refusal: str | None = None


# Plans are cached, since reading annotations would otherwise be most of the cost of replaying a step.
_plans: weakref.WeakKeyDictionary[Callable[..., Any], StepPlan] = weakref.WeakKeyDictionary()


def plan_for(fn: Callable[..., Any]) -> StepPlan:
    """Return the plan for a step's function. Raise ConfigError if it cannot be a step."""
    if type(fn) is FunctionType:
        known = _plans.get(fn)
        if known:
            return known
    if is_django_task(fn):
        raise ConfigError(
            "A @task is not a step. Write ctx.step(my_task.func, x) to run its function here, "
            "or ctx.step(lambda: my_task.enqueue(x).id) to enqueue it."
        )
    if not callable(fn):
        raise ConfigError(
            f"A step must be a function, not {type(fn).__name__}. Write ctx.step(fn, x), not ctx.step(fn(x))."
        )
    name = name_of(fn)
    if isinstance(fn, Workflow):
        raise ConfigError(f"{name} is a workflow, not a step. Use ctx.start_child({name}), or call {name}(ctx).")
    what = f'The result of step "{name}"'
    inner = inspect.unwrap(fn)
    is_plain_function = type(fn) is type(inner) is FunctionType and "<locals>" not in inner.__code__.co_qualname
    options = options_of(fn)
    codec = codec_for(annotation_of(fn, "return", what), what)
    refusal = celery_tasks.lost_options_message(fn, options.given)
    plan = StepPlan(name, options, codec, is_plain_function, refusal=refusal)
    if type(fn) is FunctionType:
        _plans[fn] = plan
    return plan


def check_arguments(plan: StepPlan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise unless every argument can be written as JSON, which is required of a step with `cluster=`."""
    for value in (*args, *kwargs.values()):
        to_plain_json(value, f'An argument of step "{plan.name}"')


def run_step(
    current: Pass,
    kind: str,
    plan: StepPlan,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Return a step's result or raise its StepError, running the step first unless its outcome is recorded.

    `kind` is "step" or "undo".
    """
    if plan.options.cluster:
        check_arguments(plan, args, kwargs)
    branch = current.branch
    # An undo step is not checked, because no workflow code follows it.
    is_checked = plan.is_checked and kind == "step" and current.stamps is not None
    if not is_checked:
        entry = current.advance(kind, plan.name)
    elif plan.is_plain_function and not kwargs:
        entry = current.advance(kind, plan.name, args)
    else:
        code = current.workflow.code
        entry = current.advance(kind, plan.name, inputs_of(fn, args, kwargs, code).identifying(code))
    if entry.status not in SETTLED:
        call = StepCall(plan.name, current.runner.step_function(fn), args, kwargs, entry.path)
        names = (*branch.lineage, kind, plan.name, str(entry.number))
        inputs = _watched_inputs(current, entry, plan, fn, args, kwargs, is_checked)
        attempt = partial(Attempt, current, entry, names, plan.options, current.codec(plan.codec), call, inputs)
        limit = plan.options.limit
        if plan.refusal and current.run.has_format_3_rules:
            _fail_without_running(current, entry, plan, ConfigError(plan.refusal))
        elif limit:
            get_queue = partial(limit.limit_queue_for, *arguments_of(fn, args, kwargs), current.run.tenant)
            if limit.key:
                get_queue = partial(tenant_scope.call, current, get_queue)
            _settle_limited(current, entry, plan, attempt, get_queue)
        else:
            _settle(current, entry, plan, attempt)
        current.mode.deliver(entry)
    if entry.detail and entry.has_changes:
        watched_inputs.stop_if_changed(current, entry)
    if entry.status == "failed":
        raise current.note_source(_failure_of(entry), entry)
    try:
        return current.codec(plan.codec).decode(entry.result or "null", "Its stored result")
    except PayloadError as error:
        current.block(f'Step "{plan.name}" at {describe_position(entry)} cannot be replayed. {error}')


def _watched_inputs(
    current: Pass,
    entry: Entry,
    plan: StepPlan,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_checked: bool,
) -> WatchedInputs | None:
    """Return the step's inputs, to be loaded and watched. Return None if they are only text and numbers."""
    if entry.has_changes:
        watched_inputs.forget_changes(entry)
    if plan.is_plain_function and SCALARS.issuperset(map(type, (*args, *kwargs.values()))):
        return None
    return WatchedInputs(current, inputs_of(fn, args, kwargs, current.workflow.code), is_checked=is_checked)


def _failure_of(entry: Entry) -> StepError:
    """Build the StepError for a failed checkpoint."""
    error = json.loads(entry.error or "")
    raised = next((_STEP_ERROR_CLASSES[each] for each in error["types"] if each in _STEP_ERROR_CLASSES), StepError)
    failure = raised(entry.name, error["message"], error["traceback"], error["types"])
    failure._raised = entry.raised
    entry.raised = None
    return failure


def _fail_without_running(current: Pass, entry: Entry, plan: StepPlan, error: ConfigError) -> None:
    """Record the error as a failed attempt, so that every replay sees it, and a retry of the run tries again."""
    entry.attempts += 1
    _record_failure(current, entry, plan.options, error, 0)


def _settle_limited(
    current: Pass, entry: Entry, plan: StepPlan, new_attempt: NewAttempt, get_queue: Callable[[], LimitQueue]
) -> None:
    """Settle a step that has a limit. A ConfigError from the limit counts as a failed attempt."""
    try:
        gate = hooks.only(LimitGates).for_step(current, entry, get_queue())
    except ConfigError as error:
        current.stop_if_databases_fault(error)
        _fail_without_running(current, entry, plan, error)
        return
    with gate:
        gate.resume()
        _settle(current, entry, plan, new_attempt, gate)


def _settle(current: Pass, entry: Entry, plan: StepPlan, new_attempt: NewAttempt, gate: StepGate | None = None) -> None:
    """Make attempts, here or on a cluster, until the step has completed or failed for good."""
    dispatch_id = current.runner.dispatch_id
    if entry.status == "cancelled":
        # A cancel since the claim has closed the checkpoint, perhaps during its backoff.
        with current.engine_queries():
            current.journal.confirm()
    while entry.status not in SETTLED:
        if entry.status == "retrying" and not current.mode.is_due(entry):
            current.mode.pause(entry, f"backs off from step {entry.name!r}")
        was_sent_here = dispatch_id is not None and entry.token == dispatch_id
        if plan.options.cluster and not (was_sent_here or current.runner.keeps_steps_here):
            if gate:
                gate.wait()
            dispatch.send(current, entry, plan.options.cluster, plan.options.timeout)
            continue
        attempt = new_attempt(gate.attempt_check() if gate else None)
        _run_attempt(current, entry, plan, attempt)
        if gate and attempt.has_begun:
            gate.leave(entry.wake_at if attempt.error and delays_asked_by(attempt.error) else None)
        elif gate and not gate.wait():
            # The step is admitted already, but its ticket's row or its run's row was locked at that moment.
            waiting.sleep(_LOCK_RETRY_SECONDS)
            continue
        if attempt.was_forbidden:
            current.before_step()
        if was_sent_here or attempt.was_forbidden:
            current.stop(outcomes.HANDED_BACK)


def _run_attempt(current: Pass, entry: Entry, plan: StepPlan, attempt: Attempt) -> None:
    """Run one attempt, and record its outcome."""
    if plan.options.timeout and abandoned_attempts.still_running()[plan.name] >= bounds.ABANDONED_ATTEMPTS:
        reason = (
            f'{bounds.ABANDONED_ATTEMPTS} attempts of step "{plan.name}" overran their timeout and still hold a thread '
            "in this process. Give the step's own calls a timeout, and restart the worker."
        )
        current.stop(current.failed_pass(reason))
    current.open_attempts[attempt] = partial(_record_attempt, entry=entry, plan=plan, attempt=attempt)
    try:
        current.mode.perform(entry, attempt)
        _record_attempt(current, entry, plan, attempt)
    finally:
        del current.open_attempts[attempt]


def _record_attempt(current: Pass, entry: Entry, plan: StepPlan, attempt: Attempt) -> None:
    """Record the outcome of an attempt, if it has run."""
    if attempt.engine_error is not None:
        error = attempt.engine_error
        if not isinstance(error, Exception):
            current.interrupt(error)
            raise error
        current.stop(current.failed_pass(f'step "{plan.name}" could not be run: {error!r}'))
    if not attempt.has_begun or attempt.was_forbidden:
        return
    entry.attempts = attempt.entry.attempts
    entry.wake_at = None
    entry.token = None
    entry.detail = attempt.entry.detail
    entry.stamp = attempt.entry.stamp
    if attempt.error is not None:
        _handle_failure(current, entry, plan, attempt, attempt.error)
        return
    current.interrupted_steps.discard(entry.call_path)
    entry.result = attempt.entry.result
    if plan.options.atomic and not attempt.discards_writes:
        entry.status = "completed"
        entry.position = attempt.entry.position
        current.note_written(entry)
        current.claim.lease.crashes = 0
    else:
        current.record(entry, "completed", attempt.took)
    log.event(current.run, "%s %r completed in %.0f ms", entry.kind, entry.name, attempt.took / 1000)
    if attempt.callback_errors:
        _report_callback_errors(current, entry, attempt.callback_errors)
    _report_recorded(attempt, None)


def _report_recorded(attempt: Attempt, error: BaseException | None) -> None:
    """Call the step's `on_recorded()` callbacks. They are not workflow code, so they may query."""
    if attempt.recorded_callbacks:
        with guard.lifted():
            attempt.report_recorded(error)


@waiting.blocking
def _report_callback_errors(current: Pass, entry: Entry, errors: list[BaseException]) -> None:
    """Log the errors of a committed step's on_commit callbacks, and mark the run as needing attention."""
    reasons = [type_and_message(error) for error in errors]
    for error, reason in zip(errors, reasons, strict=True):
        log.failure(current.run, error, "step %r: an on_commit callback raised: %s", entry.name, reason)
    text = f'An on_commit callback of step "{entry.name}" raised {reasons[0].rstrip(".")}.'
    # This write is not fenced. The callback has failed, whoever has the run by now.
    with current.engine_queries():
        Run.unscoped.filter(pk=entry.run_id).update(callback_error=printable(text))


def _handle_failure(current: Pass, entry: Entry, plan: StepPlan, attempt: Attempt, error: BaseException) -> None:
    """Record a failed attempt, or stop the pass without counting the attempt if the step was not at fault."""
    if isinstance(error, LeaseLost):
        current.stop(outcomes.LEASE_LOST)
    if isinstance(error, MiddlewareError):
        current.stop(failures.refused(current, error))
    if isinstance(error, PossibleDeadlock):
        current.stop(current.failed_pass(f'step "{plan.name}" gave way to a transaction that holds its run.'))
    if not isinstance(error, FAILURES):
        current.interrupt(error)
        raise error
    if not attempt.overran:
        if attempt.is_cancelled:
            current.mode.give_up(entry)
        if current.is_own_fault_by_now(error):
            # Recording the failure needs a connection that works.
            waiting.call_blocking(faults.recover, error)
        else:
            current.stop_if_databases_fault(error)
        # A signal to the worker's process group also ends the step's own processes, which is no fault of the step.
        if not delays_asked_by(error) and current.runner.was_told_to_stop():
            current.stop(outcomes.HANDED_BACK)
    _record_failure(current, entry, plan.options, error, attempt.took)
    _report_recorded(attempt, error)
    if attempt.lost_passes_connections:
        # Whatever the workflow had set on the connections was lost with them. A new pass sets it again.
        current.stop(outcomes.HANDED_BACK)


def _record_failure(current: Pass, entry: Entry, options: StepOptions, error: BaseException, took: int) -> None:
    """Record the error, and schedule a retry if one is allowed.

    An error that asks for a delay postpones the step without using up an attempt, up to POSTPONEMENTS times.
    """
    types = [dotted_name(kind) for kind in type(error).__mro__]
    message = message_of(error)
    report: dict[str, Any] = {"message": message, "traceback": traceback_of(error), "types": types}
    delays = delays_asked_by(error)
    earlier = json.loads(entry.error or "{}")
    report.update(attempt_log.with_failure(earlier, type(error).__name__, message, current.clock.estimate(), took))
    postponed = earlier.get("postponed", 0)
    is_postponed = bool(delays) and postponed < bounds.POSTPONEMENTS
    if is_postponed:
        entry.attempts -= 1
        report["postponed"] = postponed + 1
    will_retry = is_postponed or options.may_retry(error, entry.attempts)
    if will_retry:
        entry.wake_at = _retry_time(current, delays or [Delay(options.delay_after(entry.attempts))])
    current.interrupted_steps.discard(entry.call_path)
    entry.error = dumps(report)
    entry.raised = error
    current.record(entry, "retrying" if will_retry else "failed", took)
    if is_postponed:
        log.event(
            current.run, "%s %r is put off until %s", entry.kind, entry.name, instants.in_words(entry.wake_at or 0)
        )
        return
    which = _which_attempt(entry.attempts, options.retries, will_retry)
    reason = type_and_message(error)
    log.event(current.run, "%s %r failed%s: %s", entry.kind, entry.name, which, reason, level=logging.WARNING)


def _retry_time(current: Pass, delays: Sequence[Delay]) -> int:
    """Return the time at which the longest of the delays ends."""
    is_immediate = not any(each.span for each in delays)
    # `now_or_later()` may be ahead of the database's clock, and a retry with no delay must be due at once.
    start = current.clock.last_reading if is_immediate else current.now_or_later()
    return max(each.end(start) for each in delays)


def _which_attempt(number: int, retries: int, will_retry: bool) -> str:
    """Return the log's words for a failed attempt. With no retries there are none, since the workflow may try again."""
    if not retries:
        return ""
    if will_retry or number > retries:
        return f", attempt {number} of {retries + 1}"
    return f", attempt {number}, which is not retried"
