"""The errors that users catch, and helpers that format any exception as text."""

import asyncio
import os
import traceback
from collections.abc import Sequence
from typing import Any

from django_durable import bounds
from django_durable.redaction import without_settings

# This package's directory, for telling the engine's code from user code by file name.
PACKAGE = os.path.dirname(__file__) + os.sep

# The exceptions that count as a failure of user code. sys.exit() in a step must not end the worker's thread.
FAILURES = (Exception, SystemExit, asyncio.CancelledError)


class DurableError(Exception):
    """The base of every error in this package."""


class ConfigError(DurableError):
    """A definition, a setting or an argument is wrong."""


class PayloadError(DurableError):
    """A value cannot be stored, or does not fit its annotation."""


class PayloadTooLargeError(PayloadError):
    """A value is over the size limit. The HTTP routes answer this error with status 413."""


class UnreadablePayloadError(PayloadError):
    """A stored value needs a class that this process does not have. The run is blocked until it does."""


class WorkflowNotFoundError(ConfigError):
    """This process has no code for the named workflow."""


class RunNotFoundError(DurableError):
    """There is no run with the given id."""

    def __init__(self, run_id: str) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return f"There is no run {self.run_id!r}. Check the id; `manage.py durable list` shows the runs."


class RunConflictError(DurableError):
    """The run id is taken by a run of another workflow."""


class RewindError(DurableError):
    """The run cannot be rewound to the given checkpoint. Nothing has changed."""


class DeadlineError(DurableError):
    """A run did not end by its deadline. It is the run's error, and is never raised in the workflow."""


class RunTimeoutError(DurableError, TimeoutError):
    """`run.wait()` reached its timeout."""


class ApprovalClosedError(DurableError):
    """The approval was already decided, has expired or was withdrawn."""


class AlreadyVotedError(ApprovalClosedError):
    """This person has already decided the approval, which may still be open to others."""


class ApprovalNotFoundError(DurableError):
    """There is no approval with the given id."""


class SignalTimeoutError(DurableError):
    """A wait with a timeout reached its deadline."""

    def __init__(self, token: str) -> None:
        super().__init__(token)
        self.token = token

    def __str__(self) -> str:
        return (
            f"Nothing arrived for {self.token!r} before the deadline. "
            "Catch SignalTimeoutError in the workflow to handle this, or retry the run to wait again."
        )


class StepError(DurableError):
    """A step has used up its attempts. The error is built from the checkpoint, so every pass sees the same one."""

    # The step's original exception, set only in the pass in which the step failed. It is used only for logging.
    _raised: BaseException | None = None

    def __init__(self, step: str, message: str, traceback: str = "", types: Sequence[str] = ()) -> None:
        super().__init__(step, message, traceback, types)
        self.step = step
        self.message = message
        self.traceback = traceback
        self._types = types

    def is_a(self, kind: type[BaseException] | tuple[type[BaseException], ...]) -> bool:
        """Whether the step's exception was an instance of `kind`."""
        kinds = kind if isinstance(kind, tuple) else (kind,)
        return any(dotted_name(each) in self._types for each in kinds)

    def __str__(self) -> str:
        kind = self._types[0].rpartition(".")[2] if self._types else "an error"
        return (
            f'Step "{self.step}" failed with {kind}: {self.message}\n'
            "Catch StepError in the workflow, or fix the cause and retry the run."
        )


class StepPayloadError(StepError, PayloadError):
    """A step failed because a value cannot be stored. Either base class catches this error."""


class StepConfigError(StepError, ConfigError):
    """A step misused this package, such as by making a durable call. Either base class catches this error."""


class ChildError(DurableError):
    """A child run failed or was cancelled. From `ctx.map()` it carries the child's `index` and `input`."""

    # A digest of why the child ended. It becomes a part of the cause of a parent that fails with this error.
    _child_cause = ""

    def __init__(
        self, message: str, run_id: str, status: str, index: int | None = None, input: Any = None, error: str = ""
    ):
        super().__init__(message, run_id, status, index, input, error)
        self.error = error
        self.run_id = run_id
        self.status = status
        self.index = index
        self.input = input

    def __str__(self) -> str:
        return str(self.args[0])


def dotted_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def short_path(file: str) -> str:
    """Return the path from the working directory if the file is within it, and otherwise the whole path."""
    return file.removeprefix(os.getcwd() + os.sep)


def clipped(text: str, length: int = bounds.ERROR_LENGTH) -> str:
    """Shorten text that is longer than `length` by replacing its middle with "[...]"."""
    return text if len(text) <= length else f"{text[: length // 2]} [...] {text[-length // 2 :]}"


def printable(text: str) -> str:
    """Escape what neither a text column nor UTF-8 can hold: NUL and lone surrogates."""
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\x00")


def message_of(error: BaseException) -> str:
    """Return the error's message, clipped and without secret settings, or a placeholder if its `__str__` raises."""
    try:
        return clipped(without_settings(str(error)))
    except Exception:
        return f"<{type(error).__name__}, whose __str__ raised>"


def traceback_of(error: BaseException) -> str:
    """Format the error's traceback, without the engine's frames."""
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        link = pending.pop()
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(PACKAGE)]
        pending += filter(None, [link.__cause__, link.__context__, *(link.exceptions or ())])
    return clipped(without_settings("".join(report.format())))


def first_line(text: str) -> str:
    """Return the first line of the text, made printable and clipped to about 400 characters."""
    return clipped(printable(text.strip().partition("\n")[0]), 400)


def type_and_message(error: BaseException) -> str:
    """Return the error in one line, as in "ValueError: the first line of its message"."""
    return f"{type(error).__name__}: {first_line(message_of(error))}"
