"""The exception behind a run that fails or is blocked, and its one line at ERROR."""

import contextvars
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import TracebackType

from django_durable import bounds, log
from django_durable.engine import outcomes, rebuild_exception
from django_durable.engine.middleware_stack import MiddlewareError
from django_durable.engine.outcomes import Outcome
from django_durable.engine.passes import Pass
from django_durable.errors import PACKAGE, StepError, first_line, traceback_of

_REPORTED = ("failed", "blocked")


class RunBlocked(Exception):
    """Never raised. It is logged for a run that no exception blocked, so that error trackers group it by its reason."""


def _cause(current: Pass, outcome: Outcome) -> BaseException:
    if outcome.cause is None:
        return RunBlocked(f"{current.run.workflow}: {first_line(outcome.error)}")
    return outcome.cause


def original(error: BaseException) -> BaseException:
    """What to report for an error that has left the workflow: for a StepError, the step's own exception."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, StepError):
        return _behind(error)
    for each in list(_chain(error)):
        if isinstance(each, StepError) and each.__cause__ is None:
            each.__cause__ = _behind(each)
    return error.with_traceback(_users_frames(error))


def _behind(error: StepError) -> BaseException:
    raised = rebuild_exception.rebuild(error) if error._raised is None else error._raised
    # A timeout has no frames of users'. The call's tell one step's timeouts from another's.
    return raised.with_traceback(_users_frames(raised) or _users_frames(error))


def _chain(error: BaseException) -> Iterator[BaseException]:
    left: list[BaseException | None] = [error]
    seen = set()
    while left:
        if (each := left.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            left += [
                each.__cause__,
                each.__context__,
                *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()),
            ]


def _users_frames(error: BaseException) -> TracebackType | None:
    """The engine's differ from one runner to the next, and would split one cause into several groups."""
    links, link, kept = [], error.__traceback__, None
    while link:
        links.append(link)
        link = link.tb_next
    for each in reversed(links):
        if not each.tb_frame.f_code.co_filename.startswith(PACKAGE):
            kept = TracebackType(kept, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return kept


def refused(current: Pass, refusal: MiddlewareError) -> Outcome:
    """No attempt is used, and the workflow sees nothing, so that it neither compensates nor takes another path."""
    if current.is_databases_fault(refusal.error):
        return current.dropped(refusal.error)
    text = f"{refusal}\nFix the middleware. The run is tried again by itself.\n\n{traceback_of(refusal.error)}"
    # Sending a step to a cluster clears the run's error. A count from FAILED_PASSES up still says that it was blocked.
    tries = max(current.run.failed_passes + 1 - bounds.FAILED_PASSES, 0)
    blocked = outcomes.blocked(replace(current.run, failed_passes=tries), text.rstrip())
    return replace(blocked, failed_passes=bounds.FAILED_PASSES + tries, cause=original(refusal.error))


def within_middleware(current: Pass, decide: Callable[[], Outcome]) -> Outcome:
    if current.middleware is None:
        return decide()
    decided = []

    def work() -> BaseException | None:
        decided.append(outcome := decide())
        if outcome.status not in _REPORTED:
            return None
        outcome.context = contextvars.copy_context()
        return _cause(current, outcome)

    try:
        current.middleware.around_pass(current.connections, work, is_check=current.replay_only)
    except MiddlewareError as refusal:
        return refused(current, refusal)
    return decided[0]


def report(current: Pass, outcome: Outcome) -> None:
    """Log the outcome that was stored."""
    run = current.run
    is_still_blocked = (run.was_blocked or run.failed_passes >= bounds.FAILED_PASSES) and not current.has_written
    is_tried_again = outcome.due_in is not None
    if outcome.status in _REPORTED and not (is_still_blocked and is_tried_again):
        # With what the middleware had set, such as the tenant's tag and the trace.
        context = outcome.context or contextvars.copy_context()
        context.run(log.failure, run, _cause(current, outcome), "%s", outcome.note)
    else:
        log.event(run, "%s", outcome.note, level=logging.WARNING if outcome.failed_passes else logging.INFO)
