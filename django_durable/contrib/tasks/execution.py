"""One pass of a task's run.

Each attempt is a step of its own, with a sleep between. A step that retried itself would keep only its last error.
"""

import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from inspect import isawaitable
from typing import Any

from django.tasks import TaskContext, TaskResultStatus, task_backends
from django.tasks.signals import task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json

from django_durable import ConfigError, Context, PayloadError, StepError
from django_durable.contrib.tasks import results
from django_durable.contrib.tasks.jobs import AnyTask, Attempt, Job

_HOST = socket.gethostname()[:50]
_UNSTORABLE = "The task's return value is not JSON, so the task is not tried again."


class Execution:
    def __init__(self, task: AnyTask, job: Job, run_id: str) -> None:
        self._task = task
        self._job = job
        self._run_id = run_id
        self._sender = type(task_backends[job.backend])
        # Empty until this pass has made an attempt, so that a replay announces nothing.
        self._attempts: tuple[Attempt, ...] = ()
        self._error: BaseException | None = None

    def run(self, ctx: Context, attempt: Callable[["Execution", int], Any]) -> Any:
        number = 1
        while True:
            try:
                value = ctx.step(attempt, self, number)["value"]
            except StepError as failure:
                hopeless = failure.is_a((ConfigError, PayloadError)) or _UNSTORABLE in failure.traceback
                if hopeless or number > self._job.retries:
                    self._announce_failure(self._error or failure)
                    raise
            else:
                self._announce(TaskResultStatus.SUCCESSFUL, value)
                return value
            ctx.sleep(self._job.delay_after(number), name="backoff")
            number += 1

    def attempt(self, number: int) -> Any:
        """The step. For an async task it returns a coroutine, which the engine awaits."""
        earlier = results.history(self._run_id)[0] if number > 1 else ()
        self._attempts, self._error = (*earlier, Attempt(f"{_HOST}:{os.getpid()}", timezone.now())), None
        result = self._job.result(self._task, self._run_id, TaskResultStatus.RUNNING, self._attempts)
        task_started.send_robust(self._sender, task_result=result)
        context = [TaskContext(task_result=result)] if self._task.takes_context else []
        try:
            value = self._task.func(*context, *result.args, **result.kwargs)
            return self._await(value) if isawaitable(value) else self._record(value)
        except BaseException as error:
            self._note(error)
            raise

    async def _await(self, value: Awaitable[Any]) -> dict[str, Any]:
        try:
            return self._record(await value)
        except BaseException as error:
            self._note(error)
            raise

    def _record(self, value: Any) -> dict[str, Any]:
        try:
            return {"value": normalize_json(value), "worker": self._attempts[-1].worker_id}
        except Exception as error:
            error.add_note(_UNSTORABLE)
            raise

    def _note(self, error: BaseException) -> None:
        self._error = error
        # All that is stored of a failed step is its error. A frozen dataclass takes no note.
        with suppress(AttributeError):
            error.add_note(results.WORKER_NOTE + self._attempts[-1].worker_id)

    def _announce_failure(self, error: BaseException) -> None:
        if not self._attempts:
            return
        self._attempts = results.history(self._run_id)[0]
        # Django's own receiver logs the exception that is being handled.
        try:
            raise error
        except BaseException:
            self._announce(TaskResultStatus.FAILED)

    def _announce(self, status: TaskResultStatus, value: Any = None) -> None:
        """After the attempt's commit, so that a worker which has lost the run announces nothing."""
        if self._attempts:
            result = self._job.result(self._task, self._run_id, status, self._attempts, timezone.now(), value)
            token = results.finishing.set(result)
            task_finished.send_robust(self._sender, task_result=result)
            results.finishing.reset(token)
