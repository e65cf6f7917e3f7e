"""One pass of a task's run.

Each attempt is a step of its own, with a sleep between. A step that retried itself would keep only its last error.
"""

import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from inspect import isawaitable
from typing import Any

from django.tasks import TaskContext, TaskResultStatus, task_backends
from django.tasks.signals import task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json

from django_durable import ConfigError, Context, PayloadError, StepError, current_step
from django_durable.contrib.tasks import results
from django_durable.contrib.tasks.jobs import AnyTask, Attempt, Job

_HOST = socket.gethostname()[:50]
_HOPELESS = (ConfigError, PayloadError)
_UNSTORABLE = "The task's return value is not JSON, so the task is not tried again."


class Execution:
    def __init__(self, task: AnyTask, job: Job, run_id: str) -> None:
        self._task = task
        self._job = job
        self._run_id = run_id
        self._sender = type(task_backends[job.backend])
        self._attempts: tuple[Attempt, ...] = ()
        self._value: Any = None

    def run(self, ctx: Context, attempt: Callable[["Execution", int], Any]) -> Any:
        number = 1
        while True:
            try:
                return ctx.step(attempt, self, number)["value"]
            except StepError as failure:
                is_hopeless = failure.is_a(_HOPELESS) or _UNSTORABLE in failure.traceback
                if is_hopeless or number > self._job.retries:
                    raise
            ctx.sleep(self._job.delay_after(number), name="backoff")
            number += 1

    def attempt(self, number: int) -> Any:
        """The step. For an async task it returns a coroutine, which the engine awaits."""
        earlier = results.history(self._run_id)[0] if number > 1 else ()
        self._attempts = (*earlier, Attempt(f"{_HOST}:{os.getpid()}", timezone.now()))
        # After the commit, so that a worker which has lost the run announces nothing.
        current_step().on_recorded(partial(self._announce_outcome, number))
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
            self._value = normalize_json(value)
        except Exception as error:
            error.add_note(_UNSTORABLE)
            raise
        return {"value": self._value, "worker": self._attempts[-1].worker_id}

    def _note(self, error: BaseException) -> None:
        # All that is stored of a failed step is its error. A frozen dataclass takes no note.
        with suppress(AttributeError):
            error.add_note(results.WORKER_NOTE + self._attempts[-1].worker_id)

    def _announce_outcome(self, number: int, error: BaseException | None) -> None:
        if error is None:
            self._announce(TaskResultStatus.SUCCESSFUL, self._value)
            return
        is_hopeless = isinstance(error, _HOPELESS) or _UNSTORABLE in getattr(error, "__notes__", ())
        if is_hopeless or number > self._job.retries:
            self._attempts = results.history(self._run_id)[0]
            # Django's own receiver logs the exception that is being handled.
            try:
                raise error
            except BaseException:
                self._announce(TaskResultStatus.FAILED)

    def _announce(self, status: TaskResultStatus, value: Any = None) -> None:
        result = self._job.result(self._task, self._run_id, status, self._attempts, timezone.now(), value)
        token = results.finishing.set(result)
        task_finished.send_robust(self._sender, task_result=result)
        results.finishing.reset(token)
