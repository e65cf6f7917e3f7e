"""One pass of a task's run.

Each attempt is a step of its own, with a sleep between. A step that retried itself would keep only its last error.
"""

import logging
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from django.utils import timezone

from django_durable import ConfigError, Context, PayloadError, StepError, current_step
from django_durable.contrib.tasks import results
from django_durable.contrib.tasks.framework import (
    Task,
    TaskContext,
    TaskResultStatus,
    normalize_json,
    task_backends,
    task_finished,
    task_started,
)
from django_durable.contrib.tasks.jobs import AnyTask, Attempt, Job, step_options_of

logger = logging.getLogger("django_durable")

_HOST = socket.gethostname()[:50]
_PERMANENT_ERRORS = (ConfigError, PayloadError)
_UNSTORABLE = "The task's return value is not JSON, so the task is not tried again."


class Execution:
    """Runs a task's attempts for one pass, and sends Django's `task_started` and `task_finished` signals."""

    def __init__(self, task: AnyTask, job: Job, run_id: str) -> None:
        self._task = task
        self.job = job
        self._run_id = run_id
        self._sender = type(task_backends[job.backend])
        self._attempts: tuple[Attempt, ...] = ()
        # By attempt number, since an attempt that has timed out may return while the next one runs.
        self._values: dict[int, Any] = {}
        retry_on = step_options_of(task).get("retry_on", BaseException)
        self._retry_on = tuple(retry_on) if isinstance(retry_on, Sequence) else (retry_on,)

    def run(self, ctx: Context, attempt: Callable[["Execution", int], Any]) -> Any:
        """Attempt the task until it succeeds, fails permanently or has no retries left. This is the workflow's body."""
        number = 1
        while True:
            try:
                return ctx.step(attempt, self, number)["value"]
            except StepError as failure:
                is_permanent = failure.is_a(_PERMANENT_ERRORS) or _UNSTORABLE in failure.traceback
                if is_permanent or number > self.job.retries:
                    raise
                # `patched()` is False if the run has retried this error already, under an earlier `retry_on`.
                if not failure.is_a(self._retry_on) and ctx.patched(f"no retry after attempt {number}"):
                    raise
            ctx.sleep(self.job.delay_after(number), name="backoff")
            number += 1

    def attempt(self, number: int) -> Any:
        """Call the task once. This is the step. For an async task it returns a coroutine, which the engine awaits."""
        earlier = results.history(self._run_id)[0] if number > 1 else ()
        self._attempts = (*earlier, Attempt(f"{_HOST}:{os.getpid()}", timezone.now()))
        # `task_finished` waits for the checkpoint's commit, so that a worker which has lost the run does not send it.
        current_step().on_recorded(partial(self._send_finished_if_final, number))
        if number > 1:
            logger.info("%s %r begins attempt %d of %d", self.job.task, self._run_id, number, self.job.retries + 1)
        result = self.job.result(self._task, self._run_id, TaskResultStatus.RUNNING, self._attempts)
        task_started.send_robust(self._sender, task_result=result)
        context = [TaskContext(task_result=result)] if self._task.takes_context else []
        try:
            value = self._entry_point(*context, *result.args, **result.kwargs)
            return self._await(number, value) if isawaitable(value) else self._step_result(number, value)
        except BaseException as error:
            self._add_worker_note(error)
            raise

    @property
    def _entry_point(self) -> Callable[..., Any]:
        """The task's `call`, or for a coroutine its `acall`, unless the task's class overrides `call` alone."""
        kind = type(self._task)
        overrides_only_call = kind.call is not Task.call and kind.acall is Task.acall
        is_awaited = iscoroutinefunction(self._task.func) and not overrides_only_call
        return self._task.acall if is_awaited else self._task.call

    async def _await(self, number: int, value: Awaitable[Any]) -> dict[str, Any]:
        try:
            return self._step_result(number, await value)
        except BaseException as error:
            self._add_worker_note(error)
            raise

    def _step_result(self, number: int, value: Any) -> dict[str, Any]:
        """Return the step's result: the task's return value as JSON, and the worker's id."""
        try:
            self._values[number] = normalize_json(value)
        except Exception as error:
            error.add_note(_UNSTORABLE)
            raise
        return {"value": self._values[number], "worker": self._attempts[-1].worker_id}

    def _add_worker_note(self, error: BaseException) -> None:
        """Add the worker's id to the error as a note, since a failed step stores only its error."""
        # An exception that is a frozen dataclass cannot take a note.
        with suppress(AttributeError):
            error.add_note(results.WORKER_NOTE + self._attempts[-1].worker_id)

    def _send_finished_if_final(self, number: int, error: BaseException | None) -> None:
        """Send `task_finished` if this attempt succeeded, or failed and will not be retried."""
        if error is None:
            self._send_finished(TaskResultStatus.SUCCESSFUL, self._values[number])
            return
        is_permanent = isinstance(error, _PERMANENT_ERRORS) or _UNSTORABLE in getattr(error, "__notes__", ())
        if not is_permanent and isinstance(error, self._retry_on) and number <= self.job.retries:
            return
        ended = results.history(self._run_id)[0]
        if len(ended) < number:
            # The task raised RetryAfter, which puts this attempt off and does not end it.
            return
        self._attempts = ended
        # Raise the error again, because Django's own receiver logs the exception that is being handled.
        try:
            raise error
        except BaseException:
            self._send_finished(TaskResultStatus.FAILED)

    def _send_finished(self, status: TaskResultStatus, value: Any = None) -> None:
        """Send `task_finished`. While its receivers run, `get_result()` returns the finished result."""
        result = self.job.result(self._task, self._run_id, status, self._attempts, timezone.now(), value)
        token = results.finishing.set(result)
        try:
            task_finished.send_robust(self._sender, task_result=result)
        finally:
            results.finishing.reset(token)
