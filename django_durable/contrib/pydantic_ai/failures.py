"""Decides which of an agent's errors are retried, and carries a model's error from its step to the workflow."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic_ai.durable_exec import is_non_retryable, model_error_retry_after
from pydantic_ai.durable_exec._model_error_codec import decode_model_error, encode_model_error
from pydantic_ai.exceptions import ModelAPIError, ModelQuotaExceededError, ModelRequestRejectedError

from django_durable import RetryAfter, StepError

_NOTE_PREFIX = "Model error: "
_LONGEST_WAIT = 3600
# A note of this length survives clipping, since a stored traceback keeps more than this of its end.
_LONGEST_NOTE = 8000


class _TransientMeta(type):
    """Makes `isinstance(error, Transient)` test whether the error is worth retrying."""

    def __instancecheck__(cls, error: object) -> bool:
        is_refusal = isinstance(error, ModelRequestRejectedError | ModelQuotaExceededError)
        return isinstance(error, Exception) and not (is_refusal or is_non_retryable(error))


class Transient(Exception, metaclass=_TransientMeta):
    """For `retry_on`. Any error that might not happen on another attempt counts as an instance."""


@contextmanager
def encoding_model_errors(*, may_wait: bool) -> Iterator[None]:
    """In a step, add a note to a model's error from which the workflow can rebuild it.

    The step still fails like any other, so that a retry of the run reopens it. With `may_wait`, a transient error that
    says when to try again becomes RetryAfter.
    """
    try:
        yield
    except ModelAPIError as error:
        note = _encode_as_note(error)
        if note:
            error.add_note(note)
        wait = model_error_retry_after(error, maximum=_LONGEST_WAIT)
        if may_wait and wait and isinstance(error, Transient):
            raise RetryAfter(f"{wait:.3f}s") from error
        raise


def _encode_as_note(error: ModelAPIError) -> str | None:
    """Return the error encoded as a note, or None if it cannot be encoded or is too long."""
    encoded = encode_model_error(error)
    if encoded is None:
        return None
    # Operators read the traceback, and headers may hold cookies.
    (encoded["state"] or {}).pop("headers", None)
    note = _NOTE_PREFIX + json.dumps(encoded)
    return note if len(note) <= _LONGEST_NOTE else None


@contextmanager
def rebuilding_model_errors() -> Iterator[None]:
    """In the workflow, raise a model's original error in place of its StepError.

    `ModelFallback` and users' hooks depend on the error's class and fields.
    """
    try:
        yield
    except StepError as failure:
        last_line = failure.traceback.rstrip().rpartition("\n")[2]
        error = None
        if failure.is_a(ModelAPIError) and last_line.startswith(_NOTE_PREFIX):
            with suppress(ValueError):
                error = decode_model_error(json.loads(last_line.removeprefix(_NOTE_PREFIX)))
        if error is None:
            raise
        raise error from failure
